"""Detect drift: a change of brightness, colour, noise, contrast or sharpness that is too large to be the subject's."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.classify.looks import BANDS, COARSE, LOOK_SIZE, Looks

# The least change that counts as drift, as the logarithm of a factor. The order is that of `_weights`.
LEAST_CHANGE = np.log([1.6, 1.35, 1.25, 2.5, 1.6, 2.0])
LIGHTING = slice(4)  # the properties that depend least on the subject
NOISE, SHARPNESS = 3, 5
DEVIATIONS = 3.0  # a change within this many standard deviations of a class's photos may be chance
DETAIL_FLOOR = 2.0  # grey levels; video compression adds and removes detail that is fainter than this
RECENT_FRAMES = 16
LEAST_PROGRESS = 0.3  # under one half, because a drift that has begun tends to go on


def _weights() -> np.ndarray:
    """Return the [6, LOOK_SIZE] matrix that turns image statistics into properties.

    None reads the detail in colour, which every video codec subsamples.
    """
    red, green, blue, *rest = np.eye(LOOK_SIZE)
    luma = np.array(rest[:BANDS])
    brightness, warmth, tint = (red + green + blue) / 3, red - blue, green - (red + blue) / 2
    noise, contrast = luma[-1], luma[COARSE].mean(0)
    return np.stack([brightness, warmth, tint, noise, contrast, luma[5:8].mean(0) - contrast])


WEIGHTS = _weights()


def properties(statistics: np.ndarray) -> np.ndarray:
    """Turn [..., LOOK_SIZE] image statistics into [..., 6] logarithms of what light and a camera can change."""
    amplitudes = np.log(np.hypot(np.exp(statistics[..., 3:]), DETAIL_FLOOR))
    return np.concatenate([statistics[..., :3], amplitudes], -1) @ WEIGHTS.T


def has_changed(change: np.ndarray, tolerance: np.ndarray | float = 0.0) -> bool:
    """Whether a difference of properties is large enough to be drift. Less noise and more sharpness never are."""
    size = np.abs(change)
    size[NOISE], size[SHARPNESS] = change[NOISE], -change[SHARPNESS]
    return bool((size > np.maximum(LEAST_CHANGE, tolerance)).any())


class DriftDetector:
    """Compares frames with the training photos of the classes that they were taken for."""

    def __init__(self, photos: Looks) -> None:
        self._classes = properties(photos.means)
        self._tolerance = DEVIATIONS * np.linalg.norm(WEIGHTS @ np.linalg.inv(photos.whitening), axis=1)
        self._range = np.maximum(np.ptp(self._classes, axis=0) + self._tolerance, 1.5 * LEAST_CHANGE)
        self._recent: deque[tuple[int, np.ndarray]] = deque(maxlen=RECENT_FRAMES)

    def has_drifted(self, statistics: np.ndarray, label: int, known: bool) -> bool:
        """Whether this frame differs too much by itself, or recent frames of several classes all differ alike."""
        seen = properties(statistics)
        self._recent.append((label, seen - self._classes[label]))
        labels, changes = map(np.array, zip(*self._recent, strict=True))
        # Each class counts once, because its frames may all show the same thing. More classes lower the tolerance.
        shared = np.array([changes[labels == one].mean(0) for one in np.unique(labels)])
        return (
            has_changed(changes[-1], self._tolerance if known else 0.0)
            or has_changed(shared.mean(0), self._tolerance / len(shared))
            or (not known and has_changed(seen - self._classes.mean(0), self._tolerance))
        )

    def same_lighting(self, one: np.ndarray, other: np.ndarray) -> bool:
        """Whether a change of subject could explain the difference between two sets of image statistics."""
        return bool((np.abs(properties(one) - properties(other)) < self._range)[LIGHTING].all())


@dataclass(frozen=True)
class Drift:
    """The image statistics of a drifted stream, and estimates of what they would be without the drift."""

    statistics: np.ndarray
    baselines: tuple[np.ndarray, ...]

    def includes(self, statistics: np.ndarray, photos: Looks) -> bool:
        """Whether a frame has moved far enough from every baseline towards the drift."""
        return all(photos.progress(statistics, start, self.statistics) >= LEAST_PROGRESS for start in self.baselines)
