"""One linear filter that gives a stream the look of the training photos again."""

import numpy as np

from edge_cil_runtime.classify.looks import BAND_EDGES, BANDS, frequencies, from_planes, to_planes

MARGIN = 16  # mirrored pixels on each side, so that the filter does not wrap around
SUPPRESSION = 1.4  # a band that has gained power is mostly noise, so it is cut below its old amplitude
MAX_BOOST = 8.0  # of a band, over the overall gain
COARSE = slice(1, 4)  # the bands that neither noise nor blur reaches; they give the overall gain
BAND_CENTRES = (np.r_[0, BAND_EDGES] + np.r_[BAND_EDGES, 0.6]) / 2
MARKED_GAIN, MARKED_NOISE = 1.6, 2.5  # factors by which two things in the same light rarely differ


def _brightness(look: np.ndarray, wanted: np.ndarray) -> float:
    return np.exp(wanted[:3]).sum() / np.exp(look[:3]).sum()


def _contrast(look: np.ndarray, wanted: np.ndarray) -> float:
    """As a logarithm."""
    return (wanted - look)[3:][COARSE].mean()


def is_marked(look: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether two looks differ in brightness, contrast or noise by more than a change of subject explains."""
    contrast, finest = _contrast(look, wanted), (wanted - look)[3:][BANDS - 1]
    gain = max(abs(np.log(_brightness(look, wanted))), abs(contrast))
    return gain > np.log(MARKED_GAIN) or contrast - finest > np.log(MARKED_NOISE)


class Correction:
    def __init__(self, look: np.ndarray, wanted: np.ndarray, size: int, free: bool, colour: bool = False) -> None:
        """A free filter matches every band, and so also sharpens blur; with `colour`, it removes a cast too.

        Otherwise it does only what light and a sensor can: brightness, contrast, and less white noise.
        """
        change = wanted - look
        self._gains = np.exp(change[:3]) if colour else _brightness(look, wanted)
        amplitudes, bands = look[3:].reshape(2, BANDS), change[3:].reshape(2, BANDS)
        contrast = _contrast(look, wanted)
        shape = bands - contrast
        # What the finest band has gained is noise, and every band has gained as much.
        noise = np.exp(2 * amplitudes[:, -1:]) * -np.expm1(2 * np.minimum(shape[:, -1:], 0))
        if not free:
            without_noise = np.log(np.maximum(1 - noise / np.exp(2 * amplitudes), 1e-6)) / 2
            shape = np.minimum(np.maximum(shape, without_noise), 0)
        shaped = contrast + np.minimum(np.minimum(shape, SUPPRESSION * shape), np.log(MAX_BOOST))
        luma, chroma = (np.interp(frequencies(size + 2 * MARGIN), BAND_CENTRES, row) for row in shaped)
        self._response = np.exp(np.stack([luma, chroma, chroma])).astype(np.float32)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        means, planes = to_planes(pixels)
        padded = np.pad(planes, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)), "reflect")
        filtered = np.fft.irfft2(np.fft.rfft2(padded) * self._response, padded.shape[1:])
        return from_planes((means + 1) * self._gains - 1, filtered[:, MARGIN:-MARGIN, MARGIN:-MARGIN])
