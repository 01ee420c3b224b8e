"""One source's frames, through adaptation and a model, to sinks."""

import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import numpy as np

from edge_cil_runtime.adapt import create_adaptation
from edge_cil_runtime.adapt.base import Adaptation, Context
from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import FINDINGS, Event, TotalsEvent
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inference import ModelClosed, Priority
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.pipeline.counting import CountingStage
from edge_cil_runtime.pipeline.layout import LayoutFile, Zones
from edge_cil_runtime.pipeline.regions import kept_region
from edge_cil_runtime.pipeline.sampling import Sampled, Selected, to_samples
from edge_cil_runtime.pipeline.totals import Totals, TotalsFile
from edge_cil_runtime.pipeline.turns import BUDGET_TURNS, reserved
from edge_cil_runtime.pipeline.zone import Reading, ZoneStage
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.settings import PlasticSettings, StreamSettings
from edge_cil_runtime.sinks.base import Background, Sink
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.sources.frames import Frame, Region, Source
from edge_cil_runtime.sources.live import newest, paced
from edge_cil_runtime.threads import batched, cores, ordered_map
from edge_cil_runtime.zones import Zone

log = logging.getLogger("edge_cil")

FILE_BATCH = 4  # frames of a file that are answered together; the same on every machine, so that adaptation repeats
TOTALS_BACKLOG = 2000  # frames that may pass during a write

Value = TypeVar("Value")
Batch = list[list[Value]]  # for each frame, a value for each zone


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
        self.live = settings.realtime or source.kind == "camera"
        self.sinks: list[Sink] = []
        self.counts: Counter[str] = Counter()  # of frames: answered, reused, missed and dropped
        self._stop, self._starting = threading.Event(), threading.Lock()
        self._early_events: list[Event] | None = []  # they wait here until the sinks are attached
        self._unreadable: dict[str, None] = {}  # each message once, although a looped source repeats them
        self._source_error: Exception | None = None
        self._keep_pictures, self._announces_states = pictures, False
        self.totals, self._item_ids = Totals(self.name), count(1)
        self._settings, self._plastic = settings, plastic or PlasticSettings()
        self._zone_changes: deque[tuple[Zones, tuple[int, int], Future[None]]] = deque()
        given = {key: replace(zone, model=zone.model or model) for key, zone in (zones or {None: Zone()}).items()}
        self.models: list[Model] = list(dict.fromkeys(zone.model for zone in given.values()))
        self.layout_file = LayoutFile(self.state_file("layout.json"), source, given, self.models)
        self.zones = [self._start_zone(*zone) for zone in self.layout_file.zones().items()]
        self.totals.count_in([zone.name for zone in self.zones if zone.zone.items])
        if self.zones[0].name is None and self.zones[0].zone.roi is None:
            self.zones[0].region = kept_region(self.model.store, source)
        self._placed = not any(zone.zone.roi or zone.zone.line for zone in self.zones)
        self.takes_turns = any(one.budget is not None for one in self.models)
        self._on_the_clock = self.live or self.takes_turns
        self._one_at_a_time = one_at_a_time or self._on_the_clock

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
        camera = self.name if self.is_named else self.source.key
        return self.models[0].store.folder / "cameras" / f"{id_of(ascii(camera))}.{kind}"

    def announce_states(self) -> None:
        """Give `state` events even for a zone that has neither a name nor a dwell."""
        self._announces_states = True
        for zone in self.zones:
            zone.announces_states = True

    def change_zones(self, zones: Zones, size: tuple[int, int]) -> Future[None]:
        """Replace the zones before the next frame, which has this width and height. Any thread may call this."""
        done: Future[None] = Future()
        self._zone_changes.append((zones, size, done))
        return done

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

    def _start_zone(self, name: str | None, zone: Zone, before: ZoneStage | None = None) -> ZoneStage:
        """It takes over the adaptation of the stage that had its name, or is that stage if nothing has changed."""
        model, source, settings = zone.model, self.source, self._settings
        if model.snapshot.is_mainly_detector and source.kind != "folder" and zone.dwell is None:
            zone = replace(zone, items=zone.items or "many")
        if before and before.zone == zone and bool(before.region) == bool(zone.roi):
            return before
        if before and before.model is model:
            adaptation = before.adaptation
        else:
            context = Context(model.store, self.live, model.budget, partial(self.emit, zone=name), self._stop)
            mode = settings.adapt or ("off" if source.kind == "folder" else "continual")
            adaptation = create_adaptation(mode, context, model.snapshot, self._plastic)
            adaptation.freeze(self.layout_file.layout.frozen and mode != "off")
        adaptation.sees_crops = bool(zone.items)
        if zone.items:
            return CountingStage(name, zone, source, settings, adaptation, self.totals, self._item_ids)
        return ZoneStage(name, zone, source, settings, adaptation)

    def _apply_zone_changes(self) -> None:
        """No frame may be under way."""
        while self._zone_changes:
            zones, size, done = self._zone_changes.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    self._replace_zones(zones, size)
                    done.set_result(None)
                except EdgeCilError as error:
                    done.set_exception(error)

    def _replace_zones(self, zones: Zones, size: tuple[int, int]) -> None:
        before = {zone.name: zone for zone in self.zones}
        stages = list(self.zones)
        try:
            for name, zone in zones.items():
                stages.append(self._start_zone(name, zone, before.get(name)))
                stages[-1].place(size)
            new = stages[len(before) :]
            for event in [event for old in self.zones if old not in new for event in old.interrupt()]:
                self.emit(event)
            for stage in new:
                stage.announces_states |= self._announces_states
            self.totals.count_in([zone.name for zone in new if zone.zone.items])
            self.zones = new
        finally:
            for unused in {zone.adaptation for zone in stages} - {zone.adaptation for zone in self.zones}:
                unused.close()
        self.emit(Event("zones_changed", "the zones were changed"))

    def _close_adaptations(self) -> None:
        for zone in self.zones:
            zone.adaptation.close()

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
            stack.callback(sink.close)
        stack.callback(self._close_adaptations)
        for model in self.models:
            threading.Thread(target=model.watch, args=(self._stop, self.emit), name="revisions", daemon=True).start()

    def _finish(self) -> None:
        """Report the items that are still in view, and then the totals."""
        with suppress(ModelClosed):
            self._interrupt()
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
        items = self._read()
        if self.live:
            batches = self._answer_newest(items if self.source.kind == "camera" else paced(items, self._stop))
        else:
            batches = self._answer_file(self._until_stopped(items))
        for batch in batches:
            yield from batch

    def _answer_file(self, items: Iterator[Frame | Event]) -> Iterator[Batch[Reading]]:
        """Answer one stretch of frames after another. A change of zones ends a stretch."""
        while True:
            self._apply_zone_changes()
            stretch = iter(lambda: None if self._zone_changes else next(items, None), None)
            if self.takes_turns:
                yield from self._answer_each(stretch)
            elif self._one_at_a_time or self.totals.zones:
                yield from self._answer_in_order(stretch)
            else:
                # The next batch is decoded and scaled while the engine runs this one.
                sampled = ordered_map(to_samples, map(self._select, stretch), min(cores(), FILE_BATCH), FILE_BATCH)
                yield from ordered_map(self._answer, self._adapted(sampled, FILE_BATCH), workers=2, ahead=1)
            if not self._zone_changes:
                return

    def _turn(self) -> AbstractContextManager[None]:
        """Without a budget cameras do not take turns, so that the engine can batch their frames."""
        return BUDGET_TURNS.taken() if self.takes_turns else nullcontext()

    def _answer_newest(self, items: Iterator[Frame | Event]) -> Iterator[Batch[Reading]]:
        with ExitStack() as stack:

            def reserve_engines() -> None:
                stack.enter_context(self._turn())
                stack.enter_context(reserved(model.open_snapshot.queue for model in self.models))

            for item in newest(items, self._stop, reserve_engines):
                self._apply_zone_changes()
                batches = list(self._answer_in_order([item]))
                stack.close()
                yield from batches

    def _answer_each(self, items: Iterable[Frame | Event]) -> Iterator[Batch[Reading]]:
        for item in items:
            with self._turn():
                batches = list(self._answer_in_order([item]))
            yield from batches

    def _answer_in_order(self, items: Iterable[Frame | Event]) -> Iterator[Batch[Reading]]:
        return map(self._answer, self._adapted(map(to_samples, map(self._select, items)), 1))

    def _select(self, frame: Frame | Event) -> list[Selected] | Event:
        if isinstance(frame, Event):
            return frame
        taken = perf_counter()
        try:
            # A photo that several zones or a counter need is decoded here, and others later and in parallel.
            if (len(self.zones) > 1 or self.totals.zones) and not isinstance(frame.picture, np.ndarray):
                frame = replace(frame, picture=np.asarray(open_image(frame.picture)))
            size = None if self._placed else picture_size(frame.picture)
        except EdgeCilError as error:
            return Event("unreadable", str(error))
        if size:
            for zone in self.zones:
                zone.place(size)
            self._placed = True
        return [zone.select(frame, taken, self._keep_pictures) for zone in self.zones]

    def _adapted(self, items: Iterable[list[Sampled] | Event], batch_size: int) -> Iterator[Batch[Sampled]]:
        for frames in batched(self._without_events(items), self.adaptation.batch_size or batch_size):
            by_zone = [zone.adapt([frame[number] for frame in frames]) for number, zone in enumerate(self.zones)]
            yield [list(frame) for frame in zip(*by_zone, strict=True)]

    def _without_events(self, items: Iterable[list[Sampled] | Event]) -> Iterator[list[Sampled]]:
        for item in items:
            if not isinstance(item, Event):
                yield item
                continue
            if item.kind == "camera_lost":
                self._interrupt()
            self.emit(item)
            if item.kind == "camera_lost" and any(model.open_snapshot.inspectors for model in self.models):
                self.emit(Event("uninspected", "nothing is inspected until the camera is back"))

    def _interrupt(self) -> None:
        for zone in self.zones:
            for event in zone.interrupt():
                self.emit(event)

    def _answer(self, batch: Batch[Sampled]) -> Batch[Reading]:
        """All samples of one revision go to the engine together, whichever zone and frame they are from."""
        waiting: dict[tuple[Model, Snapshot], list[Sample]] = {}
        for frame in batch:
            for zone, (pinned, samples) in zip(self.zones, frame, strict=True):
                waiting.setdefault((zone.model, pinned.snapshot), []).extend(samples)
        started = batch[0][0][0].started
        answers = {
            snapshot: iter(snapshot.answer(samples, model.settings.top_k, Priority.CAMERA, model.deadline(started)))
            for (model, snapshot), samples in waiting.items()
        }
        return [
            [
                zone.read(pinned, [(sample, next(answers[pinned.snapshot])) for sample in samples])
                for zone, (pinned, samples) in zip(self.zones, frame, strict=True)
            ]
            for frame in batch
        ]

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
