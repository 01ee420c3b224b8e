"""The motion gate, which lets a frame reuse the last answer when nothing in the picture has changed."""

import numpy as np

from edge_cil_runtime.sources.opencv import opencv

MAX_AGE = 0.5  # seconds for which an answer may be reused
HALVINGS = 3  # this gives cells of 8 px, so that a 16 px patch covers a whole cell wherever it lies
MIN_CELLS = 28  # along a side; a small picture gets smaller cells
MIN_TOLERANCE, MAX_TOLERANCE = 10, 24  # grey levels by which a cell may differ and still count as unchanged
NOISE_FACTOR = 8  # Gaussian noise almost never exceeds this many times its median
BRIGHTNESS_TOLERANCE = 2.0  # grey levels by which the whole picture may brighten or darken
WELL_LIT = 60  # below this mean grey level real changes are smaller, so the tolerances shrink
MIN_LIGHT = 0.25  # but only to this fraction


class MotionGate:
    """Compares each frame with the last one that was answered, so that slow changes add up."""

    def __init__(self) -> None:
        self._answered: np.ndarray | None = None
        self._answered_at = 0.0

    def expire(self) -> None:
        """Let the next frame through, whatever it shows."""
        self._answered_at = -np.inf

    def unchanged(self, picture: np.ndarray, time: float) -> bool:
        """A frame that has changed becomes the one that later frames are compared with."""
        cells = halved(picture, MIN_CELLS, HALVINGS).astype(np.int16)
        if self._answered is not None and cells.shape == self._answered.shape and time - self._answered_at < MAX_AGE:
            signed = cells - self._answered
            difference = np.abs(signed)
            light = np.clip(cells[::2, ::2].mean() / WELL_LIT, MIN_LIGHT, 1)
            noise = NOISE_FACTOR * light * np.median(difference[::2, ::2])
            tolerance = np.clip(noise, light * MIN_TOLERANCE, MAX_TOLERANCE)
            if difference.max() <= tolerance and abs(signed.mean()) <= light * BRIGHTNESS_TOLERANCE:
                return True
        self._answered, self._answered_at = cells, time
        return False


def halved(picture: np.ndarray, min_side: int, max_times: int = 8) -> np.ndarray:
    """Halve a picture while its sides stay at least `min_side` long. Halving is much faster than any other resize."""
    for _ in range(max_times):
        height, width = picture.shape[0] // 2, picture.shape[1] // 2
        if min(height, width) < min_side:
            break
        cv2 = opencv()
        picture = cv2.resize(picture[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return picture
