"""One zone of a running pipeline, with its own model, adaptation and label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from time import perf_counter, time

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.preprocess import crop, picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event, StateEvent, timestamp
from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.pipeline.exclusion import Exclusion
from edge_cil_runtime.pipeline.sampling import PinnedFrame, Sampled, Selected, Selector, prepared
from edge_cil_runtime.pipeline.smoothing import Smoother
from edge_cil_runtime.pipeline.states import Dwell, relit
from edge_cil_runtime.results import Result
from edge_cil_runtime.settings import StreamSettings
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.sources.frames import Frame, Region, Source
from edge_cil_runtime.zones import Zone

DETECTOR_STAGE = "detector"  # it includes naming each object

Observed = list[tuple[Sample, Answer]]  # what the network saw and answered, for adaptation to learn from


@dataclass(frozen=True)
class Reading:
    """What one zone made of one frame."""

    pinned: PinnedFrame
    observed: Observed
    answer: Answer | None  # None repeats the last one
    corrected: bool = False
    objects: list[FoundObject] | None = None
    events: Sequence[Event] = ()


class ZoneStage:
    """The pipeline calls `select`, `adapt`, `read` and `result` for each frame. Only `read` may run out of order."""

    def __init__(
        self, name: str | None, zone: Zone, source: Source, settings: StreamSettings, adaptation: Adaptation
    ) -> None:
        self.name, self.zone, self.adaptation = name, zone, adaptation
        self.model: Model = zone.model
        self.region: Region | None = None  # a new one holds from the next frame
        self.line: tuple[float, ...] | None = None  # in fractions of the frame, if it counts crossings
        self.exclusion = Exclusion(self.model)
        is_video = source.kind != "folder"
        self.announces_states = is_video and (name is not None or zone.dwell is not None)
        self._relights = self.announces_states and settings.adapt in (None, "continual")
        self._is_video, self._hinted = is_video, False
        self._selector = Selector(self.model, settings.reuse and is_video)
        smoother = Smoother() if settings.smooth else None
        self._smoother = None if not is_video else smoother if zone.dwell is None else Dwell(zone.dwell)
        self._last: tuple[Answer, bool] | None = None  # with whether it was corrected
        self._snapshot = self.model.snapshot
        self._announced: Result | None = None
        self._next_frame: int | None = None
        self._told_of_gaps = False

    @property
    def countable_classes(self) -> list[str]:
        """They are those of the last frame. Asking the model would open it again after it has been closed."""
        snapshot = self._snapshot
        return sorted(set(snapshot.classifier.names) - snapshot.empty_labels)

    @property
    def inspects(self) -> bool:
        return bool(self._snapshot.inspectors)

    @property
    def view(self) -> View:
        return View.of(self.region, self.name or "")

    def place(self, size: tuple[int, int]) -> None:
        """Convert the zone's coordinates for the first frame, which has this width and height."""
        try:
            self.region = Region.of(self.zone.roi, size) if self.zone.roi else self.region
        except EdgeCilError as error:
            raise EdgeCilError(f"zone {self.name}: {error}" if self.name else str(error)) from error

    def skip_reuse(self) -> None:
        if self._selector.gate:
            self._selector.gate.expire()

    def select(self, frame: Frame, taken: float, keep_picture: bool) -> Selected:
        return self._selector.select(frame, self.region, taken, keep_picture or not self._is_video)

    def adapt(self, frames: Sequence[Sampled]) -> list[Sampled]:
        """Return the frames with their samples as the network is to see them."""
        ready = []
        for snapshot, group in groupby(frames, lambda frame: frame[0].snapshot):
            batch = list(group)
            adapted = (
                replace(one, excluded=self.exclusion.of(snapshot))
                for one in prepared(self.adaptation, snapshot, [one for _, samples in batch for one in samples])
            )
            ready += [(pinned, list(islice(adapted, len(samples)))) for pinned, samples in batch]
        return ready

    def read(self, pinned: PinnedFrame, observed: Observed) -> Reading:
        """Where the light differs from that of the photos, a zone with a state gets a second answer at their light."""
        if not observed:
            return Reading(pinned, observed, None)
        [(sample, answer)], snapshot = observed, pinned.snapshot
        deadline = self.model.deadline(pinned.started)
        if snapshot.finds_objects and not self._is_video:
            return _with_objects(Reading(pinned, observed, answer, sample.corrected), answer, deadline)
        may_retry = self._relights and answer.names and snapshot.queue.times.affordable(1, deadline)
        if may_retry and (second := relit(sample, answer, snapshot.classifier.looks)):
            [retried] = snapshot.answer([second], self.model.settings.top_k, Priority.CAMERA, deadline)
            seconds = {**answer.seconds, "second answer": sum(retried.seconds.values())}
            sample, answer = (second, retried) if retried.familiarity > answer.familiarity else (sample, answer)
            answer = replace(answer, passes=retried.passes, seconds=seconds)
        return Reading(pinned, observed, answer, sample.corrected)

    def result(self, reading: Reading, camera: str, on_the_clock: bool) -> Result | None:
        pinned, frame, now = reading.pinned, reading.pinned.frame, perf_counter()
        if pinned.snapshot is not self._snapshot:
            self._change_revision(pinned.snapshot)
        if reading.answer:
            self._last = reading.answer, reading.corrected
        if self._last is None:
            return None
        answer, corrected = self._last
        # In a file with no budget, the wait for other frames in the batch is no part of a frame's latency.
        work = sum(answer.seconds.values()) if reading.answer else pinned.seconds
        result = Result.of(
            answer,
            frame.source,
            self.model.settings.top_k,
            now - pinned.started if on_the_clock else work,
            self.model.budget,
            passes=answer.passes if reading.answer else 0,
            timestamp=timestamp(time() - (now - frame.captured)),
            camera=camera,
            zone=self.name,
            frame=frame.index,
            time=round(frame.time, 4),
            age_ms=round(1000 * (now - frame.captured), 3),
            drift=round(self.adaptation.drift, 3),
            adaptation=self.adaptation.state,
            corrected=corrected,
            objects=reading.objects,
            image=None if isinstance(frame.picture, bytes) and not frame.picture else frame.picture,
            region=pinned.region,
            captured=frame.captured,
        )
        shown = self._smoother.smooth(answer, frame.time) if self._smoother else answer
        return result if shown is answer else result.saying(shown)

    def events(self, reading: Reading, result: Result) -> list[Event]:
        """Return the events that follow this result."""
        return [*self._hint(result), *self._change_of_state(result), *self._gap(result)]

    def interrupt(self) -> list[Event]:
        """Note that no frames come for now, and return the events that this causes."""
        if self._smoother:
            self._smoother.reset()
        return []

    def _hint(self, result: Result) -> list[Event]:
        """Explain the first unknown answer, if the classes were taught in another part of the frame."""
        if result.label is not None or result.objects or self._hinted:
            return []
        self._hinted, hint = True, self._snapshot.region_hint(result.region, self.name or "")
        if excluded := [self._snapshot.classifier.names[row] for row in self.exclusion.of(self._snapshot)]:
            hint = (
                f"the label is unknown, and {name_some(excluded)} were taught only in other zones, so they cannot be "
                f"this zone's label; to share them, teach one of them with --roi {self.view.numbers}"
            )
        return [Event("other_region", hint, zone=self.name)] if hint else []

    def _gap(self, result: Result) -> list[Event]:
        """Say once that frames go uninspected. Later gaps show in the records' `frame`."""
        expected, self._next_frame = self._next_frame, (result.frame or 0) + 1
        if self._told_of_gaps or result.defects is None or not self._is_video or expected in (None, result.frame):
            return []
        self._told_of_gaps = True
        message = "frames come faster than they can be inspected, and the dropped ones get no verdict"
        return [Event("uninspected", f"{message}; to inspect every part that passes, use --items", zone=self.name)]

    def _change_of_state(self, result: Result) -> list[Event]:
        before = self._announced
        if not self.announces_states or (before and (before.label, before.defect) == (result.label, result.defect)):
            return []
        self._announced, previous = replace(result, image=None), before.label if before else None
        return [
            StateEvent.of(
                result.label, result.confidence, previous, result.time or 0, self.name, result.inspected.to_dict()
            )
        ]

    def _change_revision(self, snapshot: Snapshot) -> None:
        """A dwell goes on through a new revision, unless a class has gone."""
        before, self._snapshot = self._snapshot, snapshot
        kept_classes = set(before.classifier.names) <= set(snapshot.classifier.names)
        if self._smoother and not (isinstance(self._smoother, Dwell) and kept_classes):
            self._smoother.reset()


def _with_objects(reading: Reading, answer: Answer, deadline: float | None) -> Reading:
    """Add what a taught detector finds in a photo."""
    pinned, started = reading.pinned, perf_counter()
    picture = np.asarray(open_image(pinned.frame.picture))
    corner = pinned.region.box(picture_size(picture))[:2] if pinned.region else (0, 0)
    found = pinned.snapshot.find(crop(picture, pinned.region), Priority.CAMERA, deadline=deadline)
    seconds = {**answer.seconds, DETECTOR_STAGE: perf_counter() - started}
    answer = replace(answer, passes=answer.passes + pinned.snapshot.passes_to_find(found), seconds=seconds)
    return replace(reading, answer=answer, objects=[one.moved(*corner, picture_size(picture)) for one in found])
