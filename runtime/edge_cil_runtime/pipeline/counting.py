"""A zone that counts items. It passes whole frames to a counter, and the counter's crops to the model."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter, time

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import VERDICTS, Event
from edge_cil_runtime.found import Box, FoundObject, placed
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.inspecting import Seen
from edge_cil_runtime.inspection.alignment import Picture
from edge_cil_runtime.inspection.verdict import Verdict
from edge_cil_runtime.items.counted import Counted
from edge_cil_runtime.items.counter import Counter
from edge_cil_runtime.items.foreign import ForeignParts
from edge_cil_runtime.items.item import Framing, Item, Step
from edge_cil_runtime.items.line import Line
from edge_cil_runtime.items.many import ManyItems
from edge_cil_runtime.items.one import OneItem
from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.pipeline.sampling import PinnedFrame, Selected, prepared, to_sample
from edge_cil_runtime.pipeline.totals import InView, Totals
from edge_cil_runtime.pipeline.zone import DETECTOR_STAGE, Observed, Reading, ZoneStage
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.settings import StreamSettings
from edge_cil_runtime.snapshot import INSPECTION, Snapshot
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.opencv import opencv
from edge_cil_runtime.zones import Zone

log = logging.getLogger("edge_cil")

FINDING, TRACKING, NAMING = "finding", "tracking", "naming"  # stages of a frame


class CountingStage(ZoneStage):
    """It must read the frames in order, and gets them decoded. The zones of a camera share `totals` and `ids`."""

    def __init__(
        self,
        name: str | None,
        zone: Zone,
        source: Source,
        settings: StreamSettings,
        adaptation: Adaptation,
        totals: Totals,
        ids: Iterator[int],
    ) -> None:
        super().__init__(name, zone, source, replace(settings, smooth=False), adaptation)
        opencv()  # report a missing one before the first frame
        _warn_of_misses(self.model.snapshot, source)
        self._totals, self._ids = totals, ids
        self._counter: Counter | None = None
        self._box: Box = (0, 0, 0, 0)  # the part of the frame that the counter sees
        self._size = (0, 0)  # of the frame
        self._pinned: PinnedFrame | None = None  # the last frame, without its picture
        self._found: tuple[Snapshot, list[FoundObject]] | None = None  # by the detector, when it last ran
        self._foreign = ForeignParts()
        self._seconds: defaultdict[str, float] = defaultdict(float)  # of this frame's stages
        self._is_camera = source.kind == "camera"
        self._counted: Sequence[Counted] | None = None  # the counter's, as last stored; None until it resumes

    def place(self, size: tuple[int, int]) -> None:
        super().place(size)
        if line := self.zone.line:
            self.line = tuple(np.divide(line, 1 if max(line) <= 1 else size * 2).tolist())
            (left, right), (top, bottom) = sorted(self.line[::2]), sorted(self.line[1::2])
            box = np.divide(self.region.box(size), size * 2) if self.region else (0, 0, 1, 1)
            if right < box[0] or bottom < box[1] or left > box[2] or top > box[3]:
                where = f"zone {self.name}" if self.name else "the part of the frame that is watched"
                numbers = ",".join(f"{number:g}" for number in line)
                raise EdgeCilError(f"the line {numbers} lies outside {where}, in {size[0]}x{size[1]}")

    def select(self, frame: Frame, taken: float, keep_picture: bool) -> Selected:
        return PinnedFrame(frame, self.model.open_snapshot, self.region, taken, 0.0), []

    def read(self, pinned: PinnedFrame, observed: Observed) -> Reading:
        started, snapshot, picture = perf_counter(), pinned.snapshot, np.asarray(pinned.frame.picture)
        size, events, self._seconds = picture_size(picture), [], defaultdict(float)
        left, top, right, bottom = box = pinned.region.box(size) if pinned.region else (0, 0, *size)
        if self._counter is None or box != self._box:
            events += self.interrupt()
            self._counter, self._box = self._new_counter(box, size), box
        if self._counted is None and self._is_camera:
            self._resume(self._counter)
        self._size = size
        self._counter.inspect = partial(self._inspect, snapshot, pinned.started) if snapshot.inspectors else None
        self._pinned = replace(pinned, frame=replace(pinned.frame, picture=b""))
        seen, classify = picture[top:bottom, left:right], partial(self._classify, pinned, observed)
        found, passes = self._detect(snapshot, seen, pinned.frame.time) if snapshot.finds_objects else (None, 0)
        if found is not None and self.zone.items != "one":
            with self._timing(FINDING):
                found = found + self._foreign.beside(found, seen, pinned.frame.time)
        step = self._counter.update(seen, pinned.frame.time, classify, _empty(snapshot), found)
        events += self._events(step, snapshot)
        answer = replace(step.answer or _nothing(snapshot), revision=snapshot.manifest.revision)
        seconds = self._seconds | ({FINDING: step.finding} if found is None and step.finding else {})
        seconds[TRACKING] = perf_counter() - started - sum(seconds.values())
        answer = replace(answer, passes=passes + step.passes, seconds=dict(seconds))
        answer = replace(answer, inspection="nothing" if snapshot.inspectors else None)  # its objects have the verdicts
        empty = snapshot.empty_labels
        objects = [one.moved(left, top, size) for one in step.objects if one.label not in empty]
        return Reading(pinned, observed, answer, any(sample.corrected for sample, _ in observed), objects, events)

    def result(self, reading: Reading, camera: str, on_the_clock: bool) -> Result | None:
        result = super().result(reading, camera, on_the_clock)
        return result and replace(result, line=self.line, totals=self._totals.of(self.name))

    def events(self, reading: Reading, result: Result) -> list[Event]:
        return list(reading.events)

    def interrupt(self) -> list[Event]:
        if not (self._counter and self._pinned):
            return []
        classify = partial(self._classify, self._pinned, [])
        snapshot = self._pinned.snapshot
        self._counter.inspect = partial(self._inspect, snapshot, perf_counter()) if snapshot.inspectors else None
        events = self._events(self._counter.finish(classify, _empty(snapshot)), snapshot)
        self._counted, self._foreign = None, ForeignParts()
        return events

    def _resume(self, counter: Counter) -> None:
        """Tell the counter what was counted before the camera was lost, its zones changed, or the last run ended."""
        before = self._totals.in_view(self.name)
        self._counted = [one.shifted(-np.array(self._box[:2])) for one in before.things]
        counter.resume(self._counted, max(0, time() - before.seen))

    def _store_counted(self) -> None:
        if self._counter and self._counted is not None and (counted := list(self._counter.counted)) != self._counted:
            age = perf_counter() - self._pinned.frame.captured if self._pinned else 0
            self._counted, things = counted, [one.shifted(np.array(self._box[:2])) for one in counted]
            self._totals.set_in_view(self.name, InView(things=things, seen=time() - age))

    def _new_counter(self, box: Box, size: tuple[int, int]) -> Counter:
        if self.zone.items == "one":
            return OneItem(self._ids)
        return ManyItems(Line(*np.multiply(self.line, size * 2) - box[:2] * 2) if self.line else None, self._ids)

    def _detect(self, snapshot: Snapshot, picture: np.ndarray, seconds: float) -> tuple[list[FoundObject], int]:
        """Return a taught detector's objects, and the passes that they took. A still picture keeps its objects."""
        gate = self._selector.gate
        if (
            gate
            and not snapshot.inspectors
            and gate.unchanged(picture, seconds)
            and self._found
            and self._found[0] is snapshot
        ):
            return self._found[1], 0
        with self._timing(DETECTOR_STAGE):
            # Under a budget, the counter classifies each object a few times in all, and not in every frame.
            found = (snapshot.locate if self.model.budget else snapshot.find)(picture, Priority.CAMERA)
        self._found = snapshot, found
        return found, snapshot.passes_to_find(found)

    def _classify(self, pinned: PinnedFrame, observed: Observed, crops: Sequence[np.ndarray]) -> list[Answer]:
        with self._timing(NAMING):
            samples = [replace(to_sample(pinned, one), picture=None) for one in crops]
            samples = prepared(self.adaptation, pinned.snapshot, samples)
            top_k, deadline = self.model.settings.top_k, self.model.deadline(pinned.started)
            answers = pinned.snapshot.answer(samples, top_k, Priority.CAMERA, deadline)
        observed += zip(samples, answers, strict=True)
        return answers

    def _inspect(self, snapshot: Snapshot, started: float, answer: Answer, framings: Sequence[Framing]) -> Answer:
        """A product may have been taught from close or from wide photos. Each framing shows all of the thing."""
        assert snapshot.inspectors
        if not snapshot.inspectors.applies_to(answer):
            return replace(answer, inspection="class")
        best, passes = replace(answer, inspection="cut_off"), answer.passes
        for crop, corner in framings:
            with self._timing(INSPECTION):
                seen = Seen(answer, Picture.of(open_image(crop), snapshot.preprocessing.size))
                tried = placed(snapshot.inspect(seen, Priority.CAMERA, self.model.deadline(started)), corner)
            passes += tried.passes - answer.passes
            best = min(tried, best, key=_score)
            # Once the inspector has located the part, another framing would only give a defect a second chance.
            if _score(best) <= 1 or (isinstance(tried.inspection, Verdict) and tried.inspection.heats[0].window.part):
                break
        return replace(best, passes=passes)

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self._seconds[stage] += perf_counter() - started

    def _events(self, step: Step, snapshot: Snapshot) -> list[Event]:
        self._store_counted()
        items = [self._item_event(item) for item in step.items if item.label not in snapshot.empty_labels]
        for item in items:
            was_due = item.defects is not None and item.uninspected != "class"
            self._totals.add(self.name, item.label, item.direction, VERDICTS[item.defect] if was_due else None)
        warnings = [Event("too_many_objects", step.warning, zone=self.name)] if step.warning else []
        if step.gap:
            missed = f"{step.gap:.1f} s passed between two frames, so things may have been missed"
            remedy = "if this recurs, raise the frame rate, slow the belt or watch a longer stretch of it"
            warnings.append(Event("frame_gap", f"{missed} or miscounted; {remedy}", zone=self.name))
            if snapshot.inspectors:
                warnings.append(Event("uninspected", f"{missed}, and those get no verdict", zone=self.name))
        for one in step.dropped:
            if (
                one.reason not in ("empty", "mark")
                and snapshot.inspectors
                and snapshot.inspectors.applies_to(one.answer)
            ):
                thing = f"{one.label or 'an unknown thing'} (#{one.id}, at {one.ended:.2f} s)"
                cause = "was in view too briefly" if one.reason == "brief" else "did not cross the line"
                warnings.append(Event("uninspected", f"{thing} {cause}, so it gets no verdict", zone=self.name))
        return [*warnings, *items]

    def _item_event(self, item: Item) -> ItemEvent:
        times = {"started": round(item.started, 4), "ended": round(item.ended, 4)}
        box = tuple(np.add(item.box, self._box[:2] * 2).tolist())
        place = {"zone": self.name, "box": box, "direction": item.direction}
        return ItemEvent.of(placed(item.answer, self._box, self._size), id=item.id, picture=item.crop, **times, **place)


def _score(answer: Answer) -> float:
    return answer.inspection.score if isinstance(answer.inspection, Verdict) else math.inf


def _warn_of_misses(snapshot: Snapshot, source: Source) -> None:
    if not snapshot.finds_objects and source.kind == "folder":
        log.warning(
            "these photos are counted as consecutive frames of a fixed camera; "
            "to find the objects in separate photos, teach the model boxes and use predict"
        )
    if snapshot.finds_objects and (lacking := snapshot.labels_without_boxes):
        message = "the detector finds only what resembles its boxes, so it may miss %s; teach boxes of those too"
        log.warning(message, name_some(lacking))


def _empty(snapshot: Snapshot) -> str | None:
    """A counter knows one empty class. Things of the others are left out afterwards."""
    return min(snapshot.empty_labels, default=None)


def _nothing(snapshot: Snapshot) -> Answer:
    """The answer to a frame in which no object has been classified."""
    return Answer(snapshot.classifier.names, snapshot.manifest.revision, np.empty(0), 0.0, np.empty(0), 0)
