"""From a picture to a fine grid of patch features, on a network whose input is small.

The picture is cut into tiles, which give the detail, and is also run whole, which gives each patch its context.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.preprocess import HEADROOM
from edge_cil_runtime.model.store import Arrays

SIDE = 448  # the tiles together cover about this many pixels on each side
WIDEST = 768  # wider features are folded by adding their halves, which loses little and makes fitting much faster


def tiled_side(size: int) -> int:
    """Return the side to which a picture is scaled before it is cut into tiles of this size."""
    return size * max(1, round(SIDE / size))


def folded_width(width: int) -> int:
    while width > WIDEST and width % 2 == 0:
        width //= 2
    return width


def network_inputs(image: Image.Image, size: int) -> list[np.ndarray]:
    """Return the tiles in reading order and, if there are several, then the whole picture."""
    side = tiled_side(size)
    scaled = image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=HEADROOM)
    pixels, starts = np.asarray(scaled), range(0, side, size)
    tiles = [pixels[top : top + size, left : left + size].copy() for top in starts for left in starts]
    return tiles if side == size else [*tiles, np.array(scaled.resize((size, size), Image.Resampling.BICUBIC))]


def join_tiles(patches: Sequence[np.ndarray]) -> np.ndarray:
    """Turn the [patches, width] features of each network input into one [rows, columns, width] grid."""
    across, side = math.isqrt(len(patches)), math.isqrt(len(patches[0]))
    stacked = np.stack(patches)
    folded = stacked.reshape(len(patches), side**2, -1, folded_width(stacked.shape[-1])).sum(2)
    tiles = folded[: across**2].reshape(across, across, side, side, -1)
    grid = tiles.swapaxes(1, 2).reshape(across * side, across * side, -1)
    if across == 1:
        return grid
    enlarging = bilinear_weights((np.arange(len(grid)) + 0.5) / across - 0.5, 1 / across, side)
    return grid + filter_grid(folded[-1].reshape(side, side, -1), enlarging)


def filter_grid(grid: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply [outputs, inputs] weights to the rows of a square grid, and then to its columns."""
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return weights @ (weights @ grid.reshape(len(grid), -1)).reshape(len(weights), len(grid), -1)


def bilinear_weights(positions: np.ndarray, steps: np.ndarray | float, side: int) -> np.ndarray:
    """Return the [..., side] weights that sample a row at these positions. Larger steps average more of it."""
    distances = np.abs(positions.clip(0, side - 1)[..., None] - np.arange(side))
    weights = np.maximum(0, 1 - distances / np.maximum(1, steps)[..., None])
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def blur(grid: np.ndarray, radius: int) -> np.ndarray:
    steps = np.arange(len(grid))
    return filter_grid(grid, np.abs(steps[:, None] - steps) <= radius) if radius else grid


def quantise(grids: np.ndarray) -> Arrays:
    """Store [views, rows, columns, width] features in a byte each, with a range for each channel."""
    low = grids.min((0, 1, 2))
    step = np.maximum(grids.max((0, 1, 2)) - low, 1e-6) / np.float32(255)
    return {"levels": np.rint((grids - low) / step).astype(np.uint8), "low": low, "step": step}


def dequantise(arrays: Arrays) -> np.ndarray:
    return arrays["levels"] * arrays["step"] + arrays["low"]
