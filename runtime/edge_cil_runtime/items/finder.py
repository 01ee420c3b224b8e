"""Finds the objects before a fixed camera, as the regions that differ from the background."""

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.background import Background, Comparison
from edge_cil_runtime.items.boxes import rounded
from edge_cil_runtime.items.first_frame import FirstFrame
from edge_cil_runtime.items.marks import Marks
from edge_cil_runtime.items.planes import grown, means, shrink
from edge_cil_runtime.items.segmentation import ghosts, segment

GHOST_SECONDS = 0.3  # for which a vacated place must stay so, before the background is corrected
LEARNING_INTERVAL = 0.12  # seconds
LOST, LOST_SECONDS = 0.7, 3.0  # when this fraction of the scene differs for so long, the camera has been moved


class Finder:
    def __init__(self, patience: float = LOST_SECONDS, on_belt: bool = True) -> None:
        """`patience` is the seconds for which an object may fill the scene before it is taken as the new background.

        Unlike a scale, a belt may carry objects in the first frame, and the marks of its surface move.
        """
        self._patience, self._on_belt = patience, on_belt
        self._background: Background | None = None
        self._seen: Comparison | None = None
        self._free = np.empty(0, bool)  # the pixels that were background in the last frame
        self._last_free = np.empty(0)  # when each pixel last was
        self._learnt = 0.0  # when the background was last updated
        self._filled = 0.0  # seconds for which objects have filled the scene

    def reset(self) -> None:
        """Forget the scene."""
        self._background = self._seen = None

    def absorb(self) -> None:
        """Take all that was found in the last frame as background."""
        if self._background and self._seen:
            self._background.replace(~self._free, self._seen.frame / self._seen.gain)

    def find(self, picture: np.ndarray, time: float) -> list[FoundObject]:
        """A region that looks like a mark of the surface has a `certainty` of 0."""
        frame = shrink(picture)
        if self._background is None or self._filled > self._patience:
            self._start(frame, time)
            return []
        background = self._background
        seen = background.compare(frame, self._free)
        if self._first and self._first.revise(background, seen, time):
            seen = background.compare(frame, self._free)
        marks = Marks(seen) if self._on_belt else None
        labels, stats, real = segment(seen, marks)
        self._seen, self._free = seen, ~grown(real[labels], 5)
        self._last_free[self._free] = time
        if real.any() and (vacated := real & ghosts(seen, labels, self._free)).any():
            real &= ~vacated
            vacated &= means(labels, labels > 0, time - self._last_free > GHOST_SECONDS) > 0.6
            background.replace(grown(vacated[labels], 5) & ~real[labels], frame / seen.gain)
        if time - self._learnt >= LEARNING_INTERVAL:
            background.learn(seen, self._free, time - self._learnt)
            self._filled = self._filled + time - self._learnt if real[labels].mean() > LOST else 0.0
            self._learnt = time
        scale = np.tile(np.divide(picture.shape[1::-1], frame.shape[:0:-1]), 2)
        corners = np.hstack([stats[real, :2], stats[real, :2] + stats[real, 2:4]])
        solid = ~marks.among(labels) if marks and real.any() else real
        boxes = zip(corners * scale, solid[real], strict=True)
        return [FoundObject(rounded(box), None, 0.0, certainty=float(is_solid)) for box, is_solid in boxes]

    def _start(self, frame: np.ndarray, time: float) -> None:
        self._background, self._seen = Background(frame), None
        self._first = FirstFrame(frame) if self._on_belt else None
        self._free = np.ones(frame.shape[1:], bool)
        self._last_free = np.full(frame.shape[1:], float(time))
        self._learnt, self._filled = time, 0.0
