"""Linear maps over each patch and its neighbours say whether an object is centred there, and give its box."""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.detect.boxes import centres, sizes, suppress
from edge_cil_runtime.detect.grid import bilinear_weights, blur

DETECTOR = "detector"  # its name in the manifest
RINGS = ((1, 16), (2, 16), (3, 8), (5, 8))  # the distance of eight neighbours, and how many channels each gives
BIAS = 10.0  # a constant input, large enough that the ridge penalty barely affects it
SIZE_PRIOR = 0.35  # the weight of a class's usual size, without which rare classes get the size of common ones
CELLS, CELL_CHANNELS, CONTEXT = 8, 10, 1.6  # a box's surroundings: cells on a side, over this many times its size
REFINEMENT_STEP = 0.6  # a full step lets a touching object pull the box away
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
    refinement: np.ndarray  # [inputs, 4]: from a box's surroundings to the move of each side, in box sizes
    log_sizes: np.ndarray  # [classes]: the mean log of a box's side, in patches
    classes: np.ndarray  # [classes] uint64: the class ids

    def detect(self, grid: np.ndarray, least_score: float) -> Detections:
        """Find the objects in a [rows, columns, width] grid of patch features."""
        side = len(grid)
        channels = (grid - self.mean) @ self.projection
        inputs = with_neighbours(channels)
        heat = inputs @ self.heat
        rows = np.flatnonzero(heat[:, 0] > LEAST_SCORE)
        peaks = _peaks(heat[:, 0].reshape(side, side))[rows]
        heat, geometry = heat[rows], inputs[rows] @ self.geometry
        usual = self.log_sizes[heat[:, 1:].argmax(1), None]
        extents = np.exp((SIZE_PRIOR * usual + (1 - SIZE_PRIOR) * geometry[:, 2:]).clip(-1, np.log(side)))
        middles = (patch_centres(side)[rows] + geometry[:, :2] * extents).clip(0, side)
        boxes = np.hstack([middles - extents / 2, middles + extents / 2]).clip(0, side)
        kept, boxes = suppress(boxes, heat[:, 0], peaks & (heat[:, 0] >= least_score))
        moves = (surroundings(channels, boxes) @ self.refinement).clip(-0.5, 0.5) * np.tile(sizes(boxes), 2)
        return Detections(((boxes + REFINEMENT_STEP * moves) / side).clip(0, 1), heat[kept, 0], heat[kept, 1:])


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


def surroundings(grid: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return [boxes, inputs]: the first channels around each box, resampled to a fixed grid as in RoIAlign."""
    side, cell = len(grid), CONTEXT * sizes(boxes)[..., None] / CELLS
    positions = centres(boxes)[..., None] + cell * (np.arange(CELLS) - (CELLS - 1) / 2) - 0.5
    across, down = bilinear_weights(positions, cell, side).swapaxes(0, 1)
    rows = down @ grid[..., :CELL_CHANNELS].reshape(side, -1)
    cells = across[:, None] @ rows.reshape(len(boxes), CELLS, side, CELL_CHANNELS)
    return np.pad(cells.reshape(len(boxes), CELLS**2 * CELL_CHANNELS), ((0, 0), (0, 1)), constant_values=BIAS)
