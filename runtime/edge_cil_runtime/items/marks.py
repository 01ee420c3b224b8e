"""Tells the marks of a surface, such as seams and streaks, from the objects on it.

An object has an end: however long it is, some edge runs across its length. A mark fades, tapers or leaves the belt.
"""

from functools import cached_property

import numpy as np

from edge_cil_runtime.items.background import Comparison
from edge_cil_runtime.items.planes import DARK, brightness, grown, means, opened, regions, smooth
from edge_cil_runtime.sources.opencv import opencv

END = 0.48  # an end is at least this steep, as a fraction of the steepest side
REACH = 5  # the window in which an end may lie beside its region
WEIGHTS = (1, 3, 3)  # of edges in brightness and in the two colour differences
RAIL = 4.0  # an end is this many times as steep as a rail in its place
RAIL_LENGTH = 15  # pixels for which a rail's edge is straight, at least
COLOURED, VIVID = 20.0, 70.0  # squared differences in colour, in variances; no mark is vivid
BODIES = ((VIVID, 7), (COLOURED, 7), (-1.0, 11))  # the least colour and width of a part that may have a mark attached
TAIL = 8  # pixels; a shorter piece stays with its body


class Marks:
    """The marks in one frame."""

    def __init__(self, seen: Comparison) -> None:
        self._seen, self._colour = seen, smooth(seen.colour, 3)

    def among(self, labels: np.ndarray, hidden: np.ndarray | None = None) -> np.ndarray:
        """Tell for each region whether it is a mark. Edges in the `hidden` pixels are not its own."""
        count = labels.max() + 1
        reached = opencv().dilate(labels.astype(np.float32), np.ones((REACH, REACH))).astype(labels.dtype)
        where = reached > 0 if hidden is None else (reached > 0) & ~hidden
        chosen, (xx, xy, yy, rail) = np.where(labels > 0, labels, reached)[where], self._edges[:, where]
        # The mean of the doubled angles gives the direction in which a region's edges mostly face.
        angle = np.arctan2(*(np.bincount(chosen, one, count) for one in (2 * xy, xx - yy)))[chosen]
        excess = np.cos(angle) * (xx - yy) + np.sin(angle) * 2 * xy
        side, end = np.zeros((2, count))
        np.maximum.at(side, chosen, xx + yy + excess)
        np.maximum.at(end, chosen, (xx + yy - excess) * (xx + yy > rail))
        is_vivid = np.bincount(chosen, self._colour[where] > VIVID, count) > 0
        return (end < END**2 * side) & ~is_vivid

    def trim(self, mask: np.ndarray) -> np.ndarray:
        """Remove from the foreground each mark that runs out from under an object, and may join it to another."""
        for colour, width in BODIES:
            bodies = opened(regions(mask & (smooth(self._seen.colour > colour, 3) > 0.4))[0] > 0, width)
            (labels, stats), near = regions(mask & ~grown(bodies, 3)), grown(bodies, 5)
            tails = (means(labels, labels > 0, near) > 0) & (stats[:, 2:4].max(1) >= TAIL)
            if tails.any():
                mask = mask & (bodies | ~grown((tails & self.among(labels, near))[labels], 3))
        return mask

    @cached_property
    def _edges(self) -> np.ndarray:
        """The three planes of the structure tensor, and the least squared slope that is not due to a fixed edge."""
        seen = self._seen
        planes = (seen.shade, *seen.residual[1:3])
        x, y = np.stack([_slopes(plane * weight) for plane, weight in zip(planes, WEIGHTS, strict=True)], 1)
        # A seam stops where it runs under a rail, but that edge is the rail's.
        fixed = _slopes(np.log(brightness(seen.expected) + DARK))
        straight = np.hypot(*smooth(fixed, RAIL_LENGTH)) * (RAIL_LENGTH / 2)
        rail = RAIL * np.minimum(straight, opencv().dilate(np.hypot(*fixed), None))
        return np.stack([(x * x).sum(0), (x * y).sum(0), (y * y).sum(0), rail * rail])


def _slopes(plane: np.ndarray) -> np.ndarray:
    return np.stack([opencv().Sobel(plane, -1, *order) for order in ((1, 0), (0, 1))])
