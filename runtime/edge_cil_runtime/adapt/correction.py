"""A linear filter that undoes a change of light: a gain for each colour, then a gain for each band of detail."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from edge_cil_runtime.classify.looks import BAND_EDGES, BANDS, COARSE, frequencies, look_of, to_planes

MARGIN = 8  # mirrored pixels on each side, so that the filter does not wrap around
SUPPRESSION = 1.4  # a band that has gained power is mostly noise, so it is cut below its old amplitude
MAX_BOOST = 8.0  # the most that a band is amplified, on top of the contrast's gain
BAND_CENTRES = (np.r_[0, BAND_EDGES] + np.r_[BAND_EDGES, 0.6]) / 2
LEAST_FALLOFF = np.log(2.5)  # light counts as uneven if one corner has this much more than the opposite one

# What the filter may do beyond its gains. Each choice includes those before it.
Freedom = Literal["denoise", "contrast", "sharpen"]


class Correction:
    """Multiplies a picture by `gains`, and then gives each band of detail the amplitude that it has in `target`."""

    def __init__(self, pictures: Sequence[np.ndarray], gains: np.ndarray, target: np.ndarray, freedom: Freedom) -> None:
        """`pictures` are drifted frames, and `gains` broadcasts to [3, size, size]."""
        self._gains = gains.astype(np.float32)
        seen = np.mean([look_of((to_planes(one) * self._gains).transpose(1, 2, 0)) for one in pictures], axis=0)
        radii = frequencies(len(pictures[0]) + 2 * MARGIN)
        luma, chroma = (np.exp(np.interp(radii, BAND_CENTRES, row)) for row in _band_gains(seen, target, freedom))
        self._each_colour, self._their_sum = chroma.astype(np.float32), ((luma - chroma) / 3).astype(np.float32)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        planes = to_planes(pixels)
        planes *= self._gains
        means = planes.mean((1, 2), keepdims=True)
        planes -= means
        padded = np.pad(planes, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)), "reflect")
        # With the default norm, numpy would compute in double precision, which takes twice as long.
        spectrum = np.fft.rfft2(padded, norm="ortho")
        luma = spectrum.sum(0) * self._their_sum
        spectrum *= self._each_colour
        spectrum += luma
        filtered = np.fft.irfft2(spectrum, padded.shape[1:], norm="ortho")[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
        np.add(filtered, means + 0.5, out=planes, casting="same_kind")
        return np.stack(list(planes.clip(0, 255, out=planes).astype(np.uint8)), axis=-1)


def matching_gains(pictures: Sequence[np.ndarray], target: np.ndarray, colour: bool, even: bool) -> np.ndarray:
    """Return the gains that give these pictures the target's brightness.

    With `colour` they remove a colour cast, and with `even` a strong falloff of light across the picture.
    """
    field = _flat_field(pictures) if even else np.ones((1, 1), np.float32)
    seen = np.exp(np.mean([np.log((to_planes(one) * field).mean((1, 2)) + 1) for one in pictures], axis=0))
    wanted = np.exp(target[:3])
    return (wanted / seen if colour else np.full(3, wanted.sum() / seen.sum()))[:, None, None] * field


def _flat_field(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Fit a plane to the logarithm of the mean picture, and return the [size, size] gains that level it."""
    light = np.log(np.mean([to_planes(one).mean(0) for one in pictures], axis=0) + 2)
    position = np.linspace(-0.5, 0.5, len(light))
    across, down = (np.polyfit(position, light.mean(axis), 1)[0] for axis in (0, 1))
    uneven = abs(across) + abs(down) > LEAST_FALLOFF
    return np.exp(-(across * position + down * position[:, None]) * uneven).astype(np.float32)


def _band_gains(seen: np.ndarray, target: np.ndarray, freedom: Freedom) -> np.ndarray:
    """Return [2, BANDS] logarithms, for luma and for chroma."""
    power, change = np.exp(2 * seen[3:]).reshape(2, BANDS), (target - seen)[3:].reshape(2, BANDS)
    contrast = change[0, COARSE].mean()
    shape = change - contrast
    if freedom != "sharpen":
        # What the finest band has gained is white noise, and every other band has gained as much.
        noise = power[:, -1:] * -np.expm1(2 * np.minimum(shape[:, -1:], 0))
        shape = shape.clip(np.log(np.maximum(1 - noise / power, 1e-6)) / 2, 0)
    shape = np.minimum(np.minimum(shape, SUPPRESSION * shape), np.log(MAX_BOOST))
    return shape if freedom == "denoise" else shape + contrast
