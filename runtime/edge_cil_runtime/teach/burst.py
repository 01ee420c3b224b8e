"""The frames worth teaching from, out of a few seconds of camera."""

from collections.abc import Sequence

import numpy as np

PHOTOS = 12
SHARP = 0.5  # of the sharpness of the burst's better frames
DISTINCT = 3.0  # the mean change in grey levels that sensor noise does not reach, on a coarse grid


def best_frames(burst: Sequence[np.ndarray], most: int = PHOTOS) -> list[np.ndarray]:
    """Of the sharp frames, again and again the one least like those already taken. Frames are square."""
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
    return [burst[index] for index in sorted(chosen)]


def _measure(pixels: np.ndarray) -> tuple[float, np.ndarray]:
    grey = pixels.mean(2, dtype=np.float32)
    laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    cells = len(grey) // 8
    return float(laplacian.var()), grey[: 8 * cells, : 8 * cells].reshape(cells, 8, cells, 8).mean((1, 3)).ravel()
