"""Image statistics: a picture's mean colour, and how much detail it has at each scale.

Light, contrast, noise and blur each move these few numbers in their own way, and far more than a change of class does.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from edge_cil_runtime.classify.fitting import class_sums
from edge_cil_runtime.classify.heads import project

BAND_EDGES = np.array([1.5, 3, 6, 10, 16, 24, 34, 48, 68, 96]) / 224  # cycles a pixel
BANDS = len(BAND_EDGES) + 1
COARSE = slice(1, 4)  # the bands that neither noise nor blur reaches, which therefore measure contrast
LOOK_SIZE = 3 + 2 * BANDS
ROUNDING_POWER = 0.05  # what rounding to 8 bits leaves in every band
LEAST_LIMIT = 7.0
PRIOR_PHOTOS, PRIOR_SPREAD, LEAST_SPREAD = 5, 0.25, 0.05


def to_planes(pixels: np.ndarray) -> np.ndarray:
    """Copy [size, size, 3] pixels to [3, size, size] floats."""
    return np.array(pixels.transpose(2, 0, 1), np.float32, order="C")


def frequencies(size: int) -> np.ndarray:
    """Return the frequency of each element of a real 2-D transform, in cycles a pixel."""
    return np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))


def look_of(pixels: np.ndarray) -> np.ndarray:
    """Return [LOOK_SIZE] logarithms: each colour's mean, then each band's amplitude in luma, and then in chroma."""
    window, bands, counts = _window_and_bands(len(pixels))
    planes = to_planes(pixels)
    means = planes.mean((1, 2))
    planes -= means[:, None, None]
    planes *= window
    spectrum = np.fft.rfft2(planes, norm="ortho")
    grey = spectrum.sum(0) * (1 / 3)
    spectrum -= grey
    luma, chroma = 3 * np.abs(grey) ** 2, (np.abs(spectrum) ** 2).sum(0) / 2
    power = np.concatenate([np.bincount(bands, plane.ravel(), BANDS) / counts for plane in (luma, chroma)])
    return np.concatenate([np.log(means + 1), np.log(power + ROUNDING_POWER) / 2]).astype(np.float32)


@cache
def _window_and_bands(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    taper = np.sin(np.pi * np.arange(size) / size).astype(np.float32)  # or the picture's edges would count as detail
    bands = np.searchsorted(BAND_EDGES, frequencies(size)).ravel()
    return np.outer(taper, taper), bands, np.maximum(np.bincount(bands, minlength=BANDS), 1)


@dataclass(frozen=True)
class Looks:
    """The image statistics of the training photos."""

    means: np.ndarray  # [classes, LOOK_SIZE]
    whitening: np.ndarray  # [LOOK_SIZE, LOOK_SIZE], of the variation within a class
    limit: np.ndarray  # the distance from a class's mean that nearly all of its photos stay within

    def progress(self, look: np.ndarray, start: np.ndarray, end: np.ndarray) -> float:
        """Return how far `look` lies along the way from `start` to `end`, as a fraction of that way."""
        gone, way = (project(one - start, self.whitening) for one in (look, end))
        return float(gone @ way / (way @ way + 1e-12))


def fit_looks(looks: np.ndarray, labels: np.ndarray) -> Looks:
    counts = np.bincount(labels)
    means = class_sums(looks, labels, len(counts)) / counts[:, None]
    residuals, identity = looks - means[labels], np.eye(LOOK_SIZE)
    scatter = residuals.T @ residuals + PRIOR_PHOTOS * PRIOR_SPREAD**2 * identity
    covariance = scatter / (len(looks) - len(counts) + PRIOR_PHOTOS) + LEAST_SPREAD**2 * identity
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    limit = max(LEAST_LIMIT, np.quantile(np.linalg.norm(residuals @ whitening.T, axis=1), 0.98))
    return Looks(means.astype(np.float32), whitening.astype(np.float32), np.asarray(limit, np.float32))
