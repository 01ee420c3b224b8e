"""One source's frames, through adaptation and a model, to sinks."""

import logging
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import groupby, islice, takewhile
from time import perf_counter, time
from typing import TypeVar

from edge_cil_runtime.adapt import create_adaptation
from edge_cil_runtime.adapt.base import Context
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event, timestamp
from edge_cil_runtime.inference import ModelClosed, Priority
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.regions import kept_region
from edge_cil_runtime.pipeline.sampling import PinnedFrame, Sampled, Selector, to_samples
from edge_cil_runtime.pipeline.smoothing import Smoother
from edge_cil_runtime.results import Result
from edge_cil_runtime.settings import PlasticSettings, StreamSettings
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.snapshot import Sample
from edge_cil_runtime.sources.frames import Frame, Region, Roi, Source
from edge_cil_runtime.sources.live import newest, paced
from edge_cil_runtime.threads import batched, cores, ordered_map

log = logging.getLogger("edge_cil")

FILE_BATCH = 4  # frames of a file that are answered together; the same on every machine, so that adaptation repeats

Item = TypeVar("Item")
Answered = tuple[PinnedFrame, list[tuple[Sample, Answer]]]


class Pipeline:
    """Iterate over it once for its results. Each result and each event also goes to every sink."""

    def __init__(
        self,
        model: Model,
        source: Source,
        settings: StreamSettings,
        roi: Roi | None = None,
        plastic: PlasticSettings | None = None,
        pictures: bool = False,
        one_at_a_time: bool = False,
    ) -> None:
        """With `one_at_a_time`, a file's frames have a camera's latency, but fewer are answered each second."""
        self.model, self.source = model, source
        self.live = settings.realtime or source.kind == "camera"
        self.sinks: list[Sink] = []
        self.counts: Counter[str] = Counter()  # of frames: answered, reused, missed and dropped
        self._on_the_clock = self.live or model.budget is not None
        self._one_at_a_time = one_at_a_time or self._on_the_clock
        self._stop, self._starting = threading.Event(), threading.Lock()
        self._early_events: list[Event] | None = []  # they wait here until the sinks are attached
        self._unreadable: dict[str, None] = {}  # each message once, although a looped source repeats them
        self._source_error: Exception | None = None
        is_video = source.kind != "folder"
        self._selector = Selector(model, roi or kept_region(model.store, source), settings.reuse and is_video, pictures)
        self._smoother = Smoother() if settings.smooth and is_video else None
        context = Context(model.store, self.live, model.budget, self.emit, self._stop)
        mode = settings.adapt or ("continual" if is_video else "off")
        self.adaptation = create_adaptation(mode, context, model.snapshot, plastic or PlasticSettings())

    @property
    def region(self) -> Region | None:
        """The part of the frame that the model sees. A new one holds from the next frame."""
        region = self._selector.region
        return region if isinstance(region, Region) else None

    @region.setter
    def region(self, region: Region | None) -> None:
        self._selector.region = region

    def stop(self) -> None:
        """End the stream. Any thread or signal handler may call this.

        Example:
            >>> stream = model.stream(0)
            >>> threading.Timer(60, stream.stop).start()
        """
        self._stop.set()

    def skip_reuse(self) -> None:
        """Answer the next frame even if nothing has moved."""
        if self._selector.gate:
            self._selector.gate.expire()

    def emit(self, event: Event) -> None:
        """Log an event, and send it to the sinks. Any thread may call this."""
        with self._starting:
            if self._early_events is not None:
                return self._early_events.append(event)
        if event.kind == "unreadable":
            self._unreadable[event.message] = None
        else:
            log.log(logging.INFO if event.kind.startswith("correction") else logging.WARNING, "%s", event.message)
        for sink in self.sinks:
            sink.on_event(replace(event, camera=self.source.name))

    def __iter__(self) -> Iterator[Result]:
        """Unreadable files and frames do not end a stream. They are raised together after its last result."""
        with ExitStack() as stack:
            self._start(stack)
            answered = stack.enter_context(closing(self._answered()))
            stack.callback(self.stop)
            with suppress(ModelClosed):  # closing a model ends its streams
                yield from self._results(self._until_stopped(answered))
        if self._source_error:
            raise self._source_error
        if self._unreadable:
            raise EdgeCilError("\n".join(self._unreadable))

    def _start(self, stack: ExitStack) -> None:
        with self._starting:
            early, self._early_events = self._early_events, None
        if early is None:
            raise EdgeCilError("a stream can be read only once; call model.stream again for another")
        for event in early:
            self.emit(event)
        for sink in self.sinks:
            self._selector.keep_pictures |= sink.needs_pictures
            stack.callback(sink.close)
        stack.callback(self.adaptation.close)
        threading.Thread(target=self.model.watch, args=(self._stop, self.emit), name="revisions", daemon=True).start()

    def _until_stopped(self, items: Iterable[Item]) -> Iterator[Item]:
        return takewhile(lambda _: not self._stop.is_set(), items)

    def _read(self) -> Iterator[Frame | Event]:
        """A source's error is put off until the frames that came before it have been answered."""
        try:
            yield from self.source.read(self._stop)
        except Exception as error:
            self._source_error = error

    def _answered(self) -> Generator[Answered, None, None]:
        items = self._read()
        if self.live:
            batches = self._answer_newest(items if self.source.kind == "camera" else paced(items, self._stop))
        elif self._one_at_a_time:
            batches = self._answer_in_turn(self._until_stopped(items))
        else:
            # The next batch is decoded and scaled while the engine runs this one.
            selected = self._selector.select(self._until_stopped(items))
            sampled = ordered_map(to_samples, selected, min(cores(), FILE_BATCH), FILE_BATCH)
            batches = ordered_map(self._answer, self._adapted(sampled, FILE_BATCH), workers=2, ahead=1)
        for batch in batches:
            yield from batch

    def _answer_newest(self, items: Iterator[Frame | Event]) -> Iterator[list[Answered]]:
        with ExitStack() as stack:

            def reserve_engine() -> None:
                stack.enter_context(self.model.open_snapshot.queue.reserved())

            for item in newest(items, self._stop, reserve_engine):
                batches = list(self._answer_in_turn([item]))
                stack.close()
                yield from batches

    def _answer_in_turn(self, items: Iterable[Frame | Event]) -> Iterator[list[Answered]]:
        return map(self._answer, self._adapted(map(to_samples, self._selector.select(items)), 1))

    def _adapted(self, items: Iterable[Sampled | Event], batch_size: int) -> Iterator[list[Sampled]]:
        """Give batches that share a snapshot, with their samples as the network is to see them."""
        for frames in batched(self._without_events(items), self.adaptation.batch_size or batch_size):
            for snapshot, group in groupby(frames, lambda frame: frame[0].snapshot):
                batch = list(group)
                adapted = iter(self.adaptation.prepare(snapshot, [one for _, samples in batch for one in samples]))
                yield [(pinned, list(islice(adapted, len(samples)))) for pinned, samples in batch]

    def _without_events(self, items: Iterable[Sampled | Event]) -> Iterator[Sampled]:
        for item in items:
            if not isinstance(item, Event):
                yield item
                continue
            if item.kind == "camera_lost" and self._smoother:
                self._smoother.reset()
            self.emit(item)

    def _answer(self, batch: list[Sampled]) -> list[Answered]:
        first, samples = batch[0][0], [one for _, samples in batch for one in samples]
        top_k, deadline = self.model.settings.top_k, self.model.deadline(first.started)
        answers = iter(first.snapshot.answer(samples, top_k, Priority.CAMERA, deadline))
        return [(pinned, [(sample, next(answers)) for sample in own]) for pinned, own in batch]

    def _results(self, answered: Iterable[Answered]) -> Iterator[Result]:
        last, snapshot, next_index = None, None, 0
        for pinned, fresh in answered:
            if snapshot is not (snapshot := pinned.snapshot) and self._smoother:
                self._smoother.reset()
            if (last := fresh[0] if fresh else last) is None:
                continue
            result = self._result(pinned, *last, reused=not fresh)
            dropped, next_index = pinned.frame.index - next_index, pinned.frame.index + 1
            self.counts.update(answered=1, reused=not fresh, missed=bool(result.missed), dropped=self.live * dropped)
            for sink in self.sinks:
                sink.on_result(result)
            yield result
            for sample, answer in fresh:
                self.adaptation.observe(pinned.snapshot, sample, answer)

    def _result(self, pinned: PinnedFrame, sample: Sample, answer: Answer, reused: bool) -> Result:
        frame, now = pinned.frame, perf_counter()
        # In a file with no budget, the wait for other frames in the batch is no part of a frame's latency.
        work = pinned.seconds if reused else sum(answer.seconds.values())
        result = Result.of(
            answer,
            frame.source,
            self.model.settings.top_k,
            now - pinned.started if self._on_the_clock else work,
            self.model.budget,
            passes=0 if reused else answer.passes,
            timestamp=timestamp(time() - (now - frame.captured)),
            camera=self.source.name,
            frame=frame.index,
            time=round(frame.time, 4),
            age_ms=round(1000 * (now - frame.captured), 3),
            drift=round(self.adaptation.drift, 3),
            adaptation=self.adaptation.state,
            corrected=sample.corrected,
            image=None if isinstance(frame.picture, bytes) and not frame.picture else frame.picture,
            region=pinned.region,
            captured=frame.captured,
        )
        shown = self._smoother.smooth(answer, frame.time) if self._smoother else answer
        return result if shown is answer else result.saying(shown)
