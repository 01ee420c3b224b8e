"""One linear filter that gives a stream the look of the training photos again.

Matching each band's amplitude brightens what is dark, stretches what is flat, smooths noise and sharpens blur.
"""

import numpy as np

from edge_cil_runtime.classify.looks import BAND_EDGES, BANDS, frequencies, from_planes, to_planes

MARGIN = 16  # mirrored pixels on each side, so that the filter does not wrap around
SUPPRESSION = 1.4  # a band that has gained power is mostly noise, so it is cut below its old amplitude
MAX_BOOST = 8.0  # of a band, over the overall gain
COARSE = slice(1, 4)  # the bands that neither noise nor blur reaches; they give the overall gain
BAND_CENTRES = (np.r_[0, BAND_EDGES] + np.r_[BAND_EDGES, 0.6]) / 2


class Correction:
    def __init__(self, look: np.ndarray, wanted: np.ndarray, size: int, colour: bool) -> None:
        """Without `colour`, the balance of red, green and blue is left as it is."""
        change = wanted - look
        self._gains = np.exp(change[:3]) if colour else np.exp(wanted[:3]).sum() / np.exp(look[:3]).sum()
        bands = change[3:].reshape(2, BANDS)
        overall = bands[0, COARSE].mean()
        shaped = overall + np.minimum(np.minimum(bands - overall, SUPPRESSION * (bands - overall)), np.log(MAX_BOOST))
        luma, chroma = (np.interp(frequencies(size + 2 * MARGIN), BAND_CENTRES, row) for row in shaped)
        self._response = np.exp(np.stack([luma, chroma, chroma])).astype(np.float32)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        means, planes = to_planes(pixels)
        padded = np.pad(planes, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)), "reflect")
        filtered = np.fft.irfft2(np.fft.rfft2(padded) * self._response, padded.shape[1:])
        return from_planes((means + 1) * self._gains - 1, filtered[:, MARGIN:-MARGIN, MARGIN:-MARGIN])
