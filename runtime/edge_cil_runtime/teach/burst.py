"""Choosing the frames worth teaching, out of a few seconds of camera."""

from collections.abc import Sequence

import numpy as np

PHOTOS = 12
SHARP = 0.5  # a frame counts as blurry below this fraction of the sharpness of the burst's better frames
DISTINCT = 3.0  # frames count as different from this mean change in grey levels, on an 8 x 8 grid


def best_frames(burst: Sequence[np.ndarray], most: int = PHOTOS) -> list[int]:
    """Drop blurry frames, then pick diverse ones by farthest-point sampling. It takes squares, and returns indices."""
    if not burst:
        return []
    sharpness, coarse = (np.array(values) for values in zip(*map(_measure, burst), strict=True))
    distance = np.where(sharpness >= SHARP * np.quantile(sharpness, 0.8), np.inf, 0)
    chosen: list[int] = []
    index = int(sharpness.argmax())
    while len(chosen) < most and distance[index] >= DISTINCT:
        chosen.append(index)
        distance = np.minimum(distance, np.abs(coarse - coarse[index]).mean(1))
        index = int(distance.argmax())
    return sorted(chosen)


def _measure(pixels: np.ndarray) -> tuple[float, np.ndarray]:
    grey = pixels.mean(2, dtype=np.float32)
    laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    cells = len(grey) // 8
    return float(laplacian.var()), grey[: 8 * cells, : 8 * cells].reshape(cells, 8, cells, 8).mean((1, 3)).ravel()
