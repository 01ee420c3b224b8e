"""The pipeline's first stages, from frames to the network's inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from edge_cil_runtime.classify.preprocess import crop, enough_side, load_pixels, picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.motion import MotionGate, halved
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.sources.frames import Frame, Region, Roi


@dataclass(frozen=True)
class PinnedFrame:
    """A frame with the revision and the region that hold for it from start to end."""

    frame: Frame
    snapshot: Snapshot
    region: Region | None
    started: float  # when the pipeline took it
    seconds: float  # spent on the motion gate and on shrinking


# What a stage passes on. The list is empty for a frame that reuses the last answer.
Selected = tuple[PinnedFrame, list[tuple[ImageLike, Region | None]]]  # pictures, and what is still to be cut from each
Sampled = tuple[PinnedFrame, list[Sample]]


class Selector:
    """Decides which parts of each frame need an answer. It must see the frames in order."""

    def __init__(self, model: Model, region: Region | Roi | None, reuse: bool, keep_pictures: bool) -> None:
        """A region in pixels is converted at the first frame."""
        self.region, self.keep_pictures = region, keep_pictures
        self.gate = MotionGate() if reuse else None
        self._model, self._snapshot = model, model.snapshot

    def select(self, items: Iterable[Frame | Event]) -> Iterator[Selected | Event]:
        return (self._select(item) if isinstance(item, Frame) else item for item in items)

    def _select(self, frame: Frame) -> Selected | Event:
        started, region, picture = perf_counter(), self.region, frame.picture
        previous, snapshot = self._snapshot, self._model.open_snapshot
        self._snapshot = snapshot
        if self.gate and snapshot is not previous:
            self.gate.expire()
        if isinstance(region, tuple):
            try:
                size = picture_size(picture)
            except EdgeCilError as error:
                return Event("unreadable", str(error))
            region = self.region = Region.of(region, size)
        parts = [(picture, region)]
        if isinstance(picture, np.ndarray):
            # It is shrunk at once, because the dozen frames under way would hold 300 MB at 4K.
            seen = np.asarray(crop(picture, region))
            unchanged = self.gate and self.gate.unchanged(seen, frame.time)
            parts = [] if unchanged else [(halved(seen, enough_side(snapshot.preprocessing)), None)]
            frame = frame if self.keep_pictures else replace(frame, picture=b"")
        return PinnedFrame(frame, snapshot, region, started, perf_counter() - started), parts


def to_samples(item: Selected | Event) -> Sampled | Event:
    """Decode and scale. Several threads may do this at once."""
    if isinstance(item, Event):
        return item
    pinned, parts = item
    samples = []
    for picture, region in parts:
        started = perf_counter() - pinned.seconds
        try:
            pixels = load_pixels(crop(picture, region), pinned.snapshot.preprocessing)
        except EdgeCilError as error:
            return Event("unreadable", str(error))
        samples.append(Sample(pixels, seconds=perf_counter() - started))
    return pinned, samples
