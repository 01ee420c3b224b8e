"""Takes the objects that were in view at the start out of the background, as soon as they move."""

import numpy as np

from edge_cil_runtime.items.background import FLOOR, Background, Comparison
from edge_cil_runtime.items.planes import bare, grown, means, regions, residual, smooth

STANDS_OUT = 9.0  # the squared distance from the surroundings, in variances
SMALLEST, LARGEST = 0.004, 0.3  # of the zone
RAIL = 0.9  # a row or column is a rail if this fraction of it stands out
VACATED, CHANGED = 0.15, 0.4  # an object has moved when these fractions of its place are vacated and changed
STILL = 0.5  # the ground is fixed when this fraction of the scene has not changed since the last frame
TRIAL = 4.0  # seconds from the scene's first change until the background is settled
PROBATION = 8.0  # further seconds in which an erased region may still turn out to be a fixture


class FirstFrame:
    """Each region that stands out in the first frame is either a fixture or an object. What happens next tells."""

    def __init__(self, frame: np.ndarray) -> None:
        self._frame = self._last = frame
        self._bare = bare(frame)
        outstanding, self._variance = _stands_out(frame, self._bare)
        # An object that touches a straight rail would be taken for a part of it, and the two can outweigh the belt.
        straight = grown((outstanding.mean(1, keepdims=True) > RAIL) | (outstanding.mean(0) > RAIL), 3)
        if straight.any():
            self._bare = bare(np.where(outstanding, np.median(frame, axis=(1, 2), keepdims=True), frame))
            outstanding, self._variance = _stands_out(frame, self._bare)
        labels, stats = regions(outstanding & ~straight)
        edges = (stats[:, :2] == 0).sum(1) + (stats[:, :2] + stats[:, 2:4] == labels.shape[::-1]).sum(1)
        rail = (edges > 1) | (stats[:, 2:4] > 0.7 * np.array(labels.shape[::-1])).any(1)
        self._labels = (
            labels * ((stats[:, 4] > SMALLEST * labels.size) & (stats[:, 4] < LARGEST * labels.size) & ~rail)[labels]
        )
        self._erased = np.zeros(self._labels.max() + 1, bool)
        self._contrast = self._distance(frame, self._bare)
        self._deadline = np.inf if self._labels.any() else -np.inf

    def revise(self, background: Background, seen: Comparison, time: float) -> bool:
        """Erase the regions that have moved, and restore those that were only hidden. Tell if anything changed."""
        if self._deadline == np.inf and (seen.distance > STANDS_OUT).mean() < 0.002:
            return False
        if time > self._deadline + PROBATION * self._erased.any():
            return False
        self._deadline = min(self._deadline, time + TRIAL)
        frame, marked = seen.frame / seen.gain, (self._labels > 0) & (self._contrast > STANDS_OUT)
        differs = self._distance(frame, self._frame) > self._contrast / 4
        uncovered = differs & (self._distance(frame, self._bare) < self._contrast / 4)
        changed, vacated = (means(self._labels, marked, one) for one in (differs, uncovered))
        erase = ~self._erased & (vacated > VACATED) & (changed > CHANGED - vacated) & (time <= self._deadline)
        restore = self._erased & (changed < 0.1)
        for chosen, picture in ((erase, self._bare), (restore, self._frame)):
            if chosen.any():
                background.replace(grown(chosen[self._labels], 3), picture)
        self._erased ^= erase | restore
        # The guess has no texture. Where a fixed one has come into view, take it from the frame.
        still = (smooth(residual(frame, self._last)[0] ** 2, 5) < FLOOR[0]).mean() > STILL
        foreign = grown(smooth(self._distance(smooth(frame, 3), self._bare), 3) > STANDS_OUT, 3)
        revealed = grown(self._erased[self._labels], 13) & still & ~foreign & (seen.distance > 4)
        if revealed.any():
            background.replace(revealed, frame)
        self._last = frame
        return bool((erase | restore).any() or revealed.any())

    def _distance(self, frame: np.ndarray, other: np.ndarray) -> np.ndarray:
        return (residual(frame, other) ** 2 / self._variance).sum(0)


def _stands_out(frame: np.ndarray, surface: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels that stand out from a guess at the surface, and the variance of the others."""
    squares = residual(smooth(frame, 3), surface) ** 2
    variance = 2 * np.median(squares, axis=(1, 2), keepdims=True) + 2 * FLOOR[:3]
    return grown((squares / variance).sum(0) > STANDS_OUT, 3), variance
