"""The pipeline's first stages, from frames to the network's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.classify.preprocess import crop, enough_side, picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import ImageLike, open_image
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.motion import MotionGate, halved
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.sources.frames import Frame, Region


@dataclass(frozen=True)
class PinnedFrame:
    """One zone's view of a frame, with the revision and the region that hold for it from start to end."""

    frame: Frame
    snapshot: Snapshot
    region: Region | None
    started: float  # when the pipeline took the frame
    seconds: float  # spent on the motion gate and on shrinking


# What a stage passes on for each zone. The list is empty for a zone that needs no answer of its own.
Selected = tuple[PinnedFrame, list[tuple[ImageLike, Region | None]]]  # pictures, and what is still to be cut from each
Sampled = tuple[PinnedFrame, list[Sample]]


class Selector:
    """Decides whether one zone of each frame needs an answer. It must see the frames in order."""

    def __init__(self, model: Model, reuse: bool) -> None:
        self.gate = MotionGate() if reuse else None
        self._model, self._snapshot = model, model.snapshot

    def select(self, frame: Frame, region: Region | None, taken: float, keep_picture: bool) -> Selected:
        started, picture = perf_counter(), frame.picture
        previous, snapshot = self._snapshot, self._model.open_snapshot
        self._snapshot = snapshot
        if self.gate and snapshot is not previous:
            self.gate.expire()
        parts = [(picture, region)]
        if snapshot.inspectors:
            # A defect can be fainter than any tolerance for noise, so no answer is reused and no detail is dropped.
            frame = frame if keep_picture else replace(frame, picture=b"")
        elif isinstance(picture, np.ndarray):
            # It is shrunk at once, because the dozen frames under way would hold 300 MB at 4K.
            seen = np.asarray(crop(picture, region))
            unchanged = self.gate and self.gate.unchanged(seen, frame.time)
            parts = [] if unchanged else [(halved(seen, enough_side(snapshot.preprocessing)), None)]
            frame = frame if keep_picture else replace(frame, picture=b"")
        return PinnedFrame(frame, snapshot, region, taken, perf_counter() - started), parts


def to_samples(zones: list[Selected] | Event) -> list[Sampled] | Event:
    """Decode and scale one frame's zones. Several threads may do this at once."""
    if isinstance(zones, Event):
        return zones
    try:
        return [(pinned, [to_sample(pinned, *part) for part in parts]) for pinned, parts in zones]
    except EdgeCilError as error:
        return Event("unreadable", str(error))


def to_sample(pinned: PinnedFrame, picture: ImageLike, region: Region | None = None) -> Sample:
    started = perf_counter() - pinned.seconds
    snapshot = pinned.snapshot
    if snapshot.inspectors and region:
        picture = np.asarray(open_image(picture)) if not isinstance(picture, np.ndarray) else picture
        size = picture_size(picture)
        sample = replace(snapshot.sample(crop(picture, region)), place=(region.box(size)[:2], size))
    else:
        sample = snapshot.sample(crop(picture, region))
    return replace(sample, seconds=perf_counter() - started)


def prepared(adaptation: Adaptation, snapshot: Snapshot, samples: Sequence[Sample]) -> list[Sample]:
    """Adapt what is named. What is inspected stays as it was taken, so that no correction can hide a defect."""
    adapted = adaptation.prepare(snapshot, [replace(one, picture=None) for one in samples])
    return [replace(one, picture=own.picture, place=own.place) for one, own in zip(adapted, samples, strict=True)]
