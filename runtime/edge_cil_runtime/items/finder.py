"""Finds the objects before a fixed camera, as the regions that differ from the background."""

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.background import Background, Comparison, residual, smooth
from edge_cil_runtime.sources.opencv import opencv

PIXELS = 160 * 120  # a frame is shrunk to about this many; all sizes below are in those pixels
OUTLINE, CORE = 8.0, 20.0  # squared distances from the background: an object's extent, and the part that proves it
MIN_CORE = 10  # pixels
GHOST = 0.5  # a region is vacated if it is this much nearer to its surroundings than the background there is
LOST, LOST_SECONDS = 0.7, 3.0  # when this fraction of the scene differs for so long, the camera has been moved


class Finder:
    def __init__(self, patience: float = LOST_SECONDS) -> None:
        """`patience` is the seconds for which an object may fill the scene before it is taken as the new background."""
        self._patience = patience
        self._background: Background | None = None
        self._free = np.ones((0, 0), bool)  # the pixels that were background in the last frame
        self._time = self._recognised = 0.0

    def reset(self) -> None:
        """Take the next frame as the empty scene."""
        self._background = None

    def find(self, picture: np.ndarray, time: float) -> list[FoundObject]:
        frame = shrink(picture)
        if self._background is None or time - self._recognised > self._patience + (time - self._time):
            self._background, self._free = Background(frame), np.ones(frame.shape[1:], bool)
            self._time = self._recognised = time
            return []
        cv2, seen = opencv(), self._background.compare(frame, self._free)
        count, labels, stats, _ = cv2.connectedComponentsWithStats(_foreground(seen), connectivity=4)
        real = np.bincount(labels[seen.distance > CORE], minlength=count) >= MIN_CORE
        real[0] = False
        self._free = ~_grown(real[labels], 5)
        if real.any():
            ghosts = real & _ghosts(seen, labels, self._free)
            real &= ~ghosts
            if ghosts.any():
                self._background.replace(seen, _grown(ghosts[labels], 5) & ~real[labels], frame)
        self._background.learn(seen, self._free, time - self._time)
        self._time = time
        if stats[real, cv2.CC_STAT_AREA].sum() < LOST * labels.size:
            self._recognised = time
        scale = np.tile(np.divide(picture.shape[1::-1], frame.shape[:0:-1]), 2)
        corners = np.hstack([stats[real, :2], stats[real, :2] + stats[real, 2:4]])
        return [FoundObject(tuple(box), None, 0.0) for box in (corners * scale).round().astype(int).tolist()]


def shrink(picture: np.ndarray) -> np.ndarray:
    """Return a small and slightly blurred copy, as [3, height, width] float32."""
    cv2, (height, width) = opencv(), picture.shape[:2]
    scale = min(1.0, (PIXELS / (width * height)) ** 0.5)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    # Averaging is fast only when it halves.
    halvings = min(2, round(-np.log2(scale)))
    picture = cv2.resize(picture, (width << halvings, height << halvings))
    for left in reversed(range(halvings)):
        picture = cv2.resize(picture, (width << left, height << left), interpolation=cv2.INTER_AREA)
    return np.stack(cv2.split(cv2.GaussianBlur(picture.astype(np.float32), (3, 3), 0.6)))


def _foreground(seen: Comparison) -> np.ndarray:
    cv2, kernel = opencv(), np.ones((3, 3), np.uint8)
    mask = cv2.medianBlur((seen.distance > OUTLINE).astype(np.uint8), 3)
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.morphologyEx(cv2.drawContours(mask, outlines, -1, 1, cv2.FILLED), cv2.MORPH_OPEN, kernel)


def _ghosts(seen: Comparison, labels: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Tell for each region whether it is the place of a thing that was learnt as background, and has left."""
    around, rim = smooth(seen.frame, 13, free.astype(np.float32), seen.frame), _grown(free, 11) & (labels > 0)
    now, before = (
        np.bincount(labels[rim], np.abs(residual(one[:, rim], around[:, rim])).sum(0), labels.max() + 1)
        for one in (seen.frame, seen.expected)
    )
    return now < GHOST * before


def _grown(mask: np.ndarray, window: int) -> np.ndarray:
    return opencv().dilate(mask.view(np.uint8), np.ones((window, window), np.uint8)).view(bool)
