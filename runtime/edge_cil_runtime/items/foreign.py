"""A taught detector finds only what resembles its boxes. On a fixed camera, the background model finds the rest."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.boxes import covered
from edge_cil_runtime.items.finder import Finder

SAME = 0.4  # a detection and a region are one object if each has this fraction of its box in the other
APART = 0.2  # a region is another object if less than this fraction of it lies in detections
AGREED, RECENT = 0.6, 30  # the background model is trusted if it found this fraction of the last detections


class ForeignParts:
    """A moving camera makes false regions. It is known by regions that do not match the detections."""

    def __init__(self) -> None:
        self._finder = Finder()
        self._matched: deque[bool] = deque(maxlen=RECENT)

    def beside(self, detected: Sequence[FoundObject], picture: np.ndarray, time: float) -> list[FoundObject]:
        """Take the next frame, and return the objects in it that the detector has not found."""
        regions = {region: np.array(region.box) for region in self._finder.find(picture, time)}
        boxes = [np.array(one.box) for one in detected]
        if regions:  # things that have been at rest from the start are background, and prove nothing
            self._matched.extend(
                any(min(covered(box, one), covered(one, box)) > SAME for one in regions.values()) for box in boxes
            )
        if sum(self._matched) <= AGREED * len(self._matched):
            return []
        return [region for region, one in regions.items() if sum(covered(one, box) for box in boxes) < APART]
