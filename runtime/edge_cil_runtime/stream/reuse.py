"""Whether anything in the picture has changed since the last answer."""

import numpy as np

from edge_cil_runtime.stream.opencv import halved

MAX_AGE = 0.5  # seconds
HALVINGS = 3  # to cells of 8 px, so that a 16 px patch always covers a whole one, wherever it lies
LEAST_CELLS = 28  # along a side; a small picture gets smaller cells
QUIET, NOISY = 10, 24  # the least and the most grey levels by which a cell may differ and still be the same
NOISE_REACH = 8  # times the median difference, which Gaussian noise all but never exceeds
LIGHT = 2.0  # grey levels by which the whole picture may brighten or darken
WELL_LIT, DIMMEST = 60, 0.25  # in a darker picture real changes are smaller, so those shrink, down to this share


class Stillness:
    """Compares with the frame that was answered, not the one before, so that slow changes add up."""

    def __init__(self) -> None:
        self._answered: np.ndarray | None = None
        self._answered_at = 0.0

    def expire(self) -> None:
        self._answered_at = -np.inf

    def unchanged(self, picture: np.ndarray, time: float) -> bool:
        """If not, this frame is taken as the next to be answered."""
        cells = halved(picture, LEAST_CELLS, HALVINGS).astype(np.int16)
        if self._answered is not None and cells.shape == self._answered.shape and time - self._answered_at < MAX_AGE:
            signed = cells - self._answered
            difference = np.abs(signed)
            light = np.clip(cells[::2, ::2].mean() / WELL_LIT, DIMMEST, 1)
            allowed = np.clip(NOISE_REACH * light * np.median(difference[::2, ::2]), light * QUIET, NOISY)
            if difference.max() <= allowed and abs(signed.mean()) <= light * LIGHT:
                return True
        self._answered, self._answered_at = cells, time
        return False
