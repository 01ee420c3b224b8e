"""Two linear maps over each patch and its neighbours: one says whether an object is centred there, one its box."""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.detect.boxes import suppress
from edge_cil_runtime.detect.grid import blur

DETECTOR = "detector"  # its name in the manifest
RINGS = ((1, 16), (2, 16), (3, 8), (5, 8))  # the distance of eight neighbours, and how many channels each gives
BIAS = 10.0  # a constant input, large enough that the ridge penalty barely affects it
LEAST_SCORE = 0.08  # weaker patches do not even vote


@dataclass(frozen=True)
class Detections:
    """The objects of one picture, best first."""

    boxes: np.ndarray  # [objects, 4] in fractions of the picture
    scores: np.ndarray  # [objects]: about 1 for an object like the taught ones, and 0 for background
    class_scores: np.ndarray  # [objects, classes]: the same for each class that has boxes


@dataclass(frozen=True)
class Detector:
    mean: np.ndarray  # [width]
    projection: np.ndarray  # [width, channels]: two that indicate objects, and then the whitened components
    heat: np.ndarray  # [inputs, 1 + classes]: any object's centre, and then each class's
    geometry: np.ndarray  # [inputs, 4]: the offset to the centre in box sizes, and the log of the size in patches
    classes: np.ndarray  # [classes] uint64: the class ids

    def detect(self, grid: np.ndarray, least_score: float) -> Detections:
        """Find the objects in a [rows, columns, width] grid of patch features."""
        side = len(grid)
        inputs = with_neighbours((grid - self.mean) @ self.projection)
        heat = inputs @ self.heat
        rows = np.flatnonzero(heat[:, 0] > LEAST_SCORE)
        peaks = _peaks(heat[:, 0].reshape(side, side))[rows]
        heat, geometry = heat[rows], inputs[rows] @ self.geometry
        sizes = np.exp(geometry[:, 2:].clip(-1, np.log(side)))
        centres = (patch_centres(side)[rows] + geometry[:, :2] * sizes).clip(0, side)
        boxes = (np.hstack([centres - sizes / 2, centres + sizes / 2]) / side).clip(0, 1)
        kept, boxes = suppress(boxes, heat[:, 0], peaks & (heat[:, 0] >= least_score))
        return Detections(boxes, heat[kept, 0], heat[kept, 1:])


def _peaks(heat: np.ndarray) -> np.ndarray:
    """Return for each patch whether none of its eight neighbours is higher."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(heat, 1, "edge"), (3, 3))
    return (heat == windows.max((2, 3))).ravel()


def patch_centres(side: int) -> np.ndarray:
    """Return the [patches, 2] x and y of each patch, in patches."""
    return np.indices((side, side), np.float32)[::-1].reshape(2, -1).T + 0.5


def with_neighbours(grid: np.ndarray) -> np.ndarray:
    """Return [patches, inputs]: each patch's channels, and the first few of its neighbours', blurred if far away."""
    side, parts = len(grid), [grid]
    for distance, channels in RINGS:
        padding = (distance, distance)
        padded = np.pad(blur(grid[..., :channels], distance // 3), (padding, padding, (0, 0)), "edge")
        starts = (0, distance, 2 * distance)
        parts += [padded[y : y + side, x : x + side] for y in starts for x in starts if (y, x) != padding]
    return np.concatenate([*parts, np.full((side, side, 1), BIAS, np.float32)], -1).reshape(side * side, -1)
