"""Which frames are answered together, on which threads, and when."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TypeVar

import numpy as np

from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.sampling import Sampled, Selected, to_samples
from edge_cil_runtime.pipeline.turns import BUDGET_TURNS, reserved
from edge_cil_runtime.pipeline.zone import Reading
from edge_cil_runtime.pipeline.zone_set import ZoneSet
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.sources.frames import Frame
from edge_cil_runtime.sources.live import newest
from edge_cil_runtime.threads import batched, cores, ordered_map

FILE_BATCH = 4  # frames of a file that are answered together; the same on every machine, so that adaptation repeats

Value = TypeVar("Value")
Batch = list[list[Value]]  # for each frame, a value for each zone


@dataclass(frozen=True)
class Scheduler:
    """Takes a source's frames through each zone's stages, and passes on the source's events."""

    zone_set: ZoneSet
    models: Sequence[Model]
    emit: Emit
    stop: threading.Event
    keep_pictures: bool
    takes_turns: bool
    one_at_a_time: bool

    def answer_file(self, items: Iterator[Frame | Event]) -> Iterator[Batch[Reading]]:
        """Answer one stretch of frames after another. A change of zones ends a stretch."""
        while True:
            self.zone_set.apply_changes()
            stretch = iter(lambda: None if self.zone_set.has_changes else next(items, None), None)
            if self.takes_turns:
                yield from self._answer_each(stretch)
            elif self.one_at_a_time or self.zone_set.counts_items:
                yield from self._answer_in_order(stretch)
            else:
                # The next batch is decoded and scaled while the engine runs this one.
                sampled = ordered_map(to_samples, map(self._select, stretch), min(cores(), FILE_BATCH), FILE_BATCH)
                yield from ordered_map(self._answer, self._adapted(sampled, FILE_BATCH), workers=2, ahead=1)
            if not self.zone_set.has_changes:
                return

    def answer_live(self, items: Iterator[Frame | Event]) -> Iterator[Batch[Reading]]:
        """Answer the newest frame each time, and drop the others. A counter also gets some that came in a stall."""
        with ExitStack() as stack:

            def reserve_engines() -> None:
                stack.enter_context(self._turn())
                stack.enter_context(reserved(model.open_snapshot.queue for model in self.models))

            def bridges_stalls() -> bool:
                return self.zone_set.counts_items and not self.takes_turns  # a budget asks for fresh answers

            for item in newest(items, self.stop, reserve_engines, bridges_stalls):
                self.zone_set.apply_changes()
                batches = list(self._answer_in_order([item]))
                stack.close()
                yield from batches

    def _turn(self) -> AbstractContextManager[None]:
        """Without a budget cameras do not take turns, so that the engine can batch their frames."""
        return BUDGET_TURNS.taken() if self.takes_turns else nullcontext()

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
            if (len(self.zone_set.stages) > 1 or self.zone_set.counts_items) and not isinstance(
                frame.picture, np.ndarray
            ):
                frame = replace(frame, picture=np.asarray(open_image(frame.picture)))
            size = None if self.zone_set.is_placed else picture_size(frame.picture)
        except EdgeCilError as error:
            return Event("unreadable", str(error))
        if size:
            self.zone_set.place(size)
        return self.zone_set.select(frame, taken, self.keep_pictures)

    def _adapted(self, items: Iterable[list[Sampled] | Event], batch_size: int) -> Iterator[Batch[Sampled]]:
        for frames in batched(self._without_events(items), self.zone_set.stages[0].adaptation.batch_size or batch_size):
            by_zone = [
                zone.adapt([frame[number] for frame in frames]) for number, zone in enumerate(self.zone_set.stages)
            ]
            yield [list(frame) for frame in zip(*by_zone, strict=True)]

    def _without_events(self, items: Iterable[list[Sampled] | Event]) -> Iterator[list[Sampled]]:
        for item in items:
            if not isinstance(item, Event):
                yield item
                continue
            if item.kind == "camera_lost":
                self.zone_set.interrupt()
            self.emit(item)
            if item.kind == "camera_lost" and any(model.open_snapshot.inspectors for model in self.models):
                self.emit(Event("uninspected", "nothing is inspected until the camera is back"))

    def _answer(self, batch: Batch[Sampled]) -> Batch[Reading]:
        """All samples of one revision go to the engine together, whichever zone and frame they are from."""
        waiting: dict[tuple[Model, Snapshot], list[Sample]] = {}
        for frame in batch:
            for zone, (pinned, samples) in zip(self.zone_set.stages, frame, strict=True):
                waiting.setdefault((zone.model, pinned.snapshot), []).extend(samples)
        started = batch[0][0][0].started
        answers = {
            snapshot: iter(snapshot.answer(samples, model.settings.top_k, Priority.CAMERA, model.deadline(started)))
            for (model, snapshot), samples in waiting.items()
        }
        return [
            [
                zone.read(pinned, [(sample, next(answers[pinned.snapshot])) for sample in samples])
                for zone, (pinned, samples) in zip(self.zone_set.stages, frame, strict=True)
            ]
            for frame in batch
        ]
