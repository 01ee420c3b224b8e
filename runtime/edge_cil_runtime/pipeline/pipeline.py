"""One source's frames, through adaptation and a model, to sinks."""

import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import FINDINGS, Event, TotalsEvent
from edge_cil_runtime.inference import ModelClosed
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.pipeline.layout import LayoutFile, Zones
from edge_cil_runtime.pipeline.scheduling import Scheduler
from edge_cil_runtime.pipeline.totals import Totals, TotalsFile
from edge_cil_runtime.pipeline.zone import Reading, ZoneStage
from edge_cil_runtime.pipeline.zone_set import ZoneSet
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.settings import PlasticSettings, StreamSettings
from edge_cil_runtime.sinks.base import Background, Sink, closed_after
from edge_cil_runtime.sources.frames import Frame, Region, Source
from edge_cil_runtime.sources.live import paced
from edge_cil_runtime.zones import Zone

log = logging.getLogger("edge_cil")

TOTALS_BACKLOG = 2000  # frames that may pass during a write

Value = TypeVar("Value")


class _Items(Sink):
    def __init__(self) -> None:
        self._waiting: deque[ItemEvent] = deque()

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent):
            self._waiting.append(event)

    def taken(self) -> Iterator[ItemEvent]:
        while self._waiting:
            yield self._waiting.popleft()


class Pipeline:
    """Iterate over it once for a result for each zone of each frame. Results and events also go to its sinks."""

    def __init__(
        self,
        model: Model,
        source: Source,
        settings: StreamSettings,
        zones: Mapping[str | None, Zone] | None = None,
        plastic: PlasticSettings | None = None,
        pictures: bool = False,
        one_at_a_time: bool = False,
        name: str | None = None,
    ) -> None:
        """With `one_at_a_time`, a file's frames have a camera's latency, but fewer are answered each second."""
        self.source, self.name, self.is_named = source, name or source.name, name is not None
        self.sinks: list[Sink] = []
        self.counts: Counter[str] = Counter()  # of frames: answered, reused, missed and dropped
        self._stop, self._starting = threading.Event(), threading.Lock()
        self._early_events: list[Event] | None = []  # they wait here until the sinks are attached
        self._unreadable: dict[str, None] = {}  # each message once, although a looped source repeats them
        self._source_error: Exception | None = None
        self._keep_pictures, self.totals = pictures, Totals(self.name)
        given = {key: replace(zone, model=zone.model or model) for key, zone in (zones or {None: Zone()}).items()}
        self.models: list[Model] = list(dict.fromkeys(zone.model for zone in given.values()))
        self.layout_file = LayoutFile(self.state_file("layout.json"), source, given, self.models)
        plastic = plastic or PlasticSettings()
        self._zone_set = ZoneSet(source, settings, plastic, self.totals, self.emit, self._stop, self.layout_file)
        self.live = self._zone_set.live
        self.takes_turns = any(one.budget is not None for one in self.models)
        self._on_the_clock = self.live or self.takes_turns
        self._one_at_a_time = one_at_a_time

    @property
    def zones(self) -> list[ZoneStage]:
        return self._zone_set.stages

    @property
    def model(self) -> Model:
        """The first zone's model."""
        return self.zones[0].model

    @property
    def adaptation(self) -> Adaptation:
        """The first zone's adaptation."""
        return self.zones[0].adaptation

    @property
    def region(self) -> Region | None:
        """The part of the frame that the first zone sees."""
        return self.zones[0].region

    def stop(self) -> None:
        """End the stream. Any thread or signal handler may call this.

        Example:
            >>> stream = model.stream(0)
            >>> threading.Timer(60, stream.stop).start()
        """
        self._stop.set()

    def items(self) -> Iterator[ItemEvent]:
        """Run the stream, and give its items in place of its frames' results.

        Returns:
            Each item as soon as it is counted.

        Example:
            >>> stream = model.stream("belt.mp4", items="many")
            >>> for item in stream.items():
            ...     print(item.id, item.label, item.box)
            >>> stream.totals.of().counts
            {'gear': 3, 'nut': 2}
        """
        if not self.totals.zones:
            raise EdgeCilError("this stream counts no items; call model.stream with items='one' or items='many'")
        self.sinks.append(found := _Items())
        with closing(self.__iter__()) as results:
            for _ in results:
                yield from found.taken()
        yield from found.taken()  # those that were still in view

    def keep_totals(self, path: str | os.PathLike[str]) -> None:
        """Count on from the totals in this file, and keep it up to date. Call this before the stream starts.

        Example:
            >>> stream.keep_totals("totals.json")
        """
        self.sinks.append(Background(TotalsFile(self.totals, Path(path)), self.live, TOTALS_BACKLOG, self.emit))

    def reset_totals(self, zone: str | None = None) -> list[TotalsEvent]:
        """Count from zero, in one zone or in all. Any thread may call this.

        Args:
            zone: The zone's name. By default all zones are reset.

        Returns:
            Each zone's totals as they were just before.

        Example:
            >>> stream.reset_totals()
        """
        if zone is not None and zone not in self.totals.zones:
            raise EdgeCilError(f"there is no zone {zone!r} that counts items")
        before = [self.totals.reset(name) for name in (self.totals.zones if zone is None else [zone])]
        for one in before:
            self.emit(self.totals.of(one.zone))
        return before

    def close_if_unused(self) -> None:
        """Close the sinks of a stream that was never read. One that is read closes them itself."""
        with self._starting:
            early, self._early_events = self._early_events, None
        if early is not None:
            unused, self.sinks = self.sinks, []
            for sink in unused:
                sink.close()

    def state_file(self, kind: str) -> Path:
        """Return where this camera keeps something for its next run."""
        keys = (self.name, self.name) if self.is_named else (self.source.key, self.source.former_key or self.source.key)
        path, former = (self.models[0].store.folder / "cameras" / f"{id_of(ascii(key))}.{kind}" for key in keys)
        if former.exists() and not path.exists():
            try:
                former.rename(path)
            except OSError:  # the model may be read-only
                return former
        return path

    def announce_states(self) -> None:
        """Give `state` events even for a zone that has neither a name nor a dwell."""
        self._zone_set.announce_states()

    def change_zones(self, zones: Zones, size: tuple[int, int]) -> Future[None]:
        """Replace the zones before the next frame, which has this width and height. Any thread may call this."""
        return self._zone_set.change(zones, size)

    def skip_reuse(self) -> None:
        """Answer the next frame even if nothing has moved."""
        for zone in self.zones:
            zone.skip_reuse()

    def emit(self, event: Event, zone: str | None = None) -> None:
        """Send an event to the sinks, and log it if it is a notice. Any thread may call this."""
        event = replace(event, camera=self.name, zone=event.zone or zone)
        with self._starting:
            if self._early_events is not None:
                return self._early_events.append(event)
        if event.kind == "unreadable":
            self._unreadable[event.message] = None
        elif event.kind not in FINDINGS:
            level = logging.INFO if event.kind.startswith(("correction", "zones")) else logging.WARNING
            parts = self.name if self.is_named else None, event.zone, event.message
            log.log(level, "%s", ": ".join(filter(None, parts)))
        for sink in self.sinks:
            sink.on_event(event)

    def __iter__(self) -> Generator[Result, None, None]:
        """Unreadable files and frames do not end a stream. They are raised together after its last result."""
        with ExitStack() as stack:
            self._start(stack)
            answered = stack.enter_context(closing(self._answered()))
            stack.callback(self._finish)
            stack.callback(self.stop)
            # A frame that has been read may hold an item, so a stream that counts does not drop it when it stops.
            with suppress(ModelClosed):  # closing a model ends its streams
                yield from self._results(answered if self.totals.zones else self._until_stopped(answered))
        if self._source_error:
            raise self._source_error
        if self._unreadable:
            raise EdgeCilError("\n".join(self._unreadable))

    def _start(self, stack: ExitStack) -> None:
        with self._starting:
            early, self._early_events = self._early_events, None
        if early is None:
            raise EdgeCilError("a stream can be read only once; call model.stream again for another")
        # Each zone's adaptation gives the same notices.
        for event in {(one.kind, one.message, one.kind in FINDINGS and one.zone): one for one in early}.values():
            self.emit(event)
        for sink in self.sinks:
            self._keep_pictures |= sink.needs_pictures
            stack.enter_context(closed_after(sink))
        stack.callback(self._zone_set.close)
        for model in self.models:
            threading.Thread(target=model.watch, args=(self._stop, self.emit), name="revisions", daemon=True).start()

    def _finish(self) -> None:
        """Report the items that are still in view, and then the totals."""
        with suppress(ModelClosed):
            self._zone_set.interrupt()
        for name in self.totals.zones:
            self.emit(self.totals.of(name))

    def _until_stopped(self, items: Iterable[Value]) -> Iterator[Value]:
        return takewhile(lambda _: not self._stop.is_set(), items)

    def _read(self) -> Iterator[Frame | Event]:
        """A source's error is put off until the frames that came before it have been answered."""
        try:
            yield from self.source.read(self._stop)
        except Exception as error:
            self._source_error = error

    def _answered(self) -> Generator[list[Reading], None, None]:
        options = self._keep_pictures, self.takes_turns, self._one_at_a_time
        scheduler, items = Scheduler(self._zone_set, self.models, self.emit, self._stop, *options), self._read()
        if self.live:
            batches = scheduler.answer_live(items if self.source.kind == "camera" else paced(items, self._stop))
        else:
            batches = scheduler.answer_file(self._until_stopped(items))
        for batch in batches:
            yield from batch

    def _results(self, answered: Iterable[list[Reading]]) -> Iterator[Result]:
        next_index = 0
        for readings in answered:
            pairs = list(zip(self.zones, readings, strict=True))
            results = [one for zone, reading in pairs if (one := zone.result(reading, self.name, self._on_the_clock))]
            if len(results) < len(pairs):
                continue
            index = readings[0].pinned.frame.index
            dropped, next_index = index - next_index, index + 1
            reused, missed = not any(one.passes for one in results), any(one.missed for one in results)
            self.counts.update(answered=1, reused=int(reused), missed=int(missed), dropped=self.live * dropped)
            for sink in self.sinks:
                sink.on_frame(results)
            for (zone, reading), result in zip(pairs, results, strict=True):
                for event in zone.events(reading, result):
                    self.emit(event)
            yield from results
            for zone, reading in pairs:
                for sample, answer in reading.observed:
                    zone.adaptation.observe(reading.pinned.snapshot, sample, answer)
