"""How a picture looks, whatever it shows: its colour, and how much detail it has at each scale.

Light, contrast, noise and blur each move these few numbers in their own way, and far more than a change of class does.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from edge_cil_runtime.classify.fitting import class_sums
from edge_cil_runtime.classify.heads import project

BAND_EDGES = np.array([1.5, 3, 6, 10, 16, 24, 34, 48, 68, 96]) / 224  # cycles a pixel
BANDS = len(BAND_EDGES) + 1
LOOK_SIZE = 3 + 2 * BANDS
ROUNDING_POWER = 0.05  # what rounding to 8 bits leaves in every band
PRIOR_PHOTOS, PRIOR_SPREAD, LEAST_SPREAD = 5, 0.25, 0.05
LEAST_LIMIT = 7.0  # in deviations; chance alone rarely takes LOOK_SIZE numbers further


def to_planes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each colour [3], and the rest as luma and two chroma planes [3, size, size]."""
    colours = np.array(pixels.transpose(2, 0, 1), np.float32, order="C")
    means = colours.mean((1, 2))
    red, green, blue = colours - means[:, None, None]
    return means, np.stack([(red + green + blue) * 3**-0.5, (red - blue) * 2**-0.5, (red - 2 * green + blue) * 6**-0.5])


def from_planes(means: np.ndarray, planes: np.ndarray) -> np.ndarray:
    luma, first, second = planes[0] * 3**-0.5, planes[1] * 2**-0.5, planes[2] * 6**-0.5
    colours = np.stack([luma + first + second, luma - 2 * second, luma - first + second])
    colours += means.astype(np.float32)[:, None, None] + 0.5
    return np.ascontiguousarray(colours.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def frequencies(size: int) -> np.ndarray:
    """Of each element of a real 2-D transform, in cycles a pixel."""
    return np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))


def look_of(pixels: np.ndarray) -> np.ndarray:
    """[LOOK_SIZE] logarithms: the mean of each colour, then the amplitude of each band in luma, then in chroma."""
    means, planes = to_planes(pixels)
    window, bands, counts = _measuring(len(pixels))
    spectrum = np.fft.rfft2(planes * window, norm="ortho")
    luma, first, second = (spectrum.real**2 + spectrum.imag**2).reshape(3, -1)
    power = np.concatenate([np.bincount(bands, plane, BANDS) / counts for plane in (luma, (first + second) / 2)])
    return np.concatenate([np.log(means + 1), np.log(power + ROUNDING_POWER) / 2]).astype(np.float32)


@cache
def _measuring(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    taper = np.sin(np.pi * np.arange(size) / size).astype(np.float32)  # or the picture's edges would count as detail
    bands = np.searchsorted(BAND_EDGES, frequencies(size)).ravel()
    return np.outer(taper, taper), bands, np.maximum(np.bincount(bands, minlength=BANDS), 1)


@dataclass(frozen=True)
class Looks:
    """The looks of the training photos."""

    means: np.ndarray  # [classes, LOOK_SIZE]
    whitening: np.ndarray
    limit: np.ndarray  # the distance from a class's mean that nearly all of its photos stay within

    def distance(self, look: np.ndarray, other: np.ndarray) -> float:
        return float(np.linalg.norm(project(look - other, self.whitening)))

    def progress(self, look: np.ndarray, start: np.ndarray, end: np.ndarray) -> float:
        """How far a look lies along the way from one to another, as a share of that way."""
        gone, way = (project(one - start, self.whitening) for one in (look, end))
        return float(gone @ way / (way @ way + 1e-12))

    def is_unusual(self, look: np.ndarray, label: int) -> bool:
        return self.distance(look, self.means[label]) > float(self.limit)


def fit_looks(looks: np.ndarray, labels: np.ndarray) -> Looks:
    counts = np.bincount(labels)
    means = class_sums(looks, labels, len(counts)) / counts[:, None]
    residuals, identity = looks - means[labels], np.eye(LOOK_SIZE)
    scatter = residuals.T @ residuals + PRIOR_PHOTOS * PRIOR_SPREAD**2 * identity
    covariance = scatter / (len(looks) - len(counts) + PRIOR_PHOTOS) + LEAST_SPREAD**2 * identity
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    limit = max(LEAST_LIMIT, np.quantile(np.linalg.norm(residuals @ whitening.T, axis=1), 0.98))
    return Looks(means.astype(np.float32), whitening.astype(np.float32), np.asarray(limit, np.float32))
