"""Finds the objects before a fixed camera, as the regions that differ from the background."""

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.background import Background, Comparison
from edge_cil_runtime.items.first_frame import FirstFrame
from edge_cil_runtime.items.planes import grown, means, regions, residual, shrink, smooth
from edge_cil_runtime.sources.opencv import opencv

OUTLINE, CORE = 8.0, 20.0  # squared distances from the background: an object's extent, and the part that proves it
FAINT = 6.0
NECK, THICK, MIN_DEPTH = 0.4, 0.65, 8
MIN_CORE = 10  # pixels
SHARP = 0.35  # an outline is sharp where the brightness changes by this fraction of its contrast in one pixel
GHOST = 0.5  # a region is vacated if it is this much nearer to its surroundings than the background there is
LOST, LOST_SECONDS = 0.7, 3.0  # when this fraction of the scene differs for so long, the camera has been moved
GHOST_SECONDS = 0.3
LEARNING_INTERVAL = 0.12  # seconds


class Finder:
    def __init__(self, patience: float = LOST_SECONDS) -> None:
        """`patience` is the seconds for which an object may fill the scene before it is taken as the new background."""
        self._patience = patience
        self._background: Background | None = None

    def reset(self) -> None:
        """Take the next frame as the empty scene."""
        self._background = None

    def find(self, picture: np.ndarray, time: float) -> list[FoundObject]:
        frame = shrink(picture)
        if self._background is None or self._time - self._recognised > self._patience:
            self._background, self._first = Background(frame), FirstFrame(frame)
            self._free = np.ones(frame.shape[1:], bool)  # the pixels that were background in the last frame
            self._last_free = np.full(frame.shape[1:], time)
            self._time = self._recognised = self._learnt = time
            return []
        background, self._time = self._background, time
        seen = background.compare(frame, self._free)
        if self._first.revise(background, seen, time):
            seen = background.compare(frame, self._free)
        labels, stats = _separated(*regions(_foreground(seen.distance)))
        real = np.bincount(labels[seen.distance > CORE], minlength=len(stats)) >= MIN_CORE
        real[0] = False
        if real.any():
            real &= ~_shadows(seen, labels)
        self._free = ~grown(real[labels], 5)
        if real.any():
            ghosts = real & _ghosts(seen, labels, self._free)
            real &= ~ghosts
            ghosts &= means(labels, labels > 0, time - self._last_free > GHOST_SECONDS) > 0.6
            if ghosts.any():
                background.replace(grown(ghosts[labels], 5) & ~real[labels], frame / seen.gain)
            self.dbg = seen, labels, stats, real.copy()
        self._last_free[self._free] = time
        if time - self._learnt >= LEARNING_INTERVAL:
            background.learn(seen, self._free, time - self._learnt)
            self._learnt = time
        if stats[real, 4].sum() < LOST * labels.size:
            self._recognised = time
        scale = np.tile(np.divide(picture.shape[1::-1], frame.shape[:0:-1]), 2)
        corners = np.hstack([stats[real, :2], stats[real, :2] + stats[real, 2:4]])
        return [FoundObject(tuple(box), None, 0.0) for box in (corners * scale).round().astype(int).tolist()]


def _foreground(distance: np.ndarray) -> np.ndarray:
    cv2 = opencv()
    # Blur spreads a strong object beyond its outline, and would join it to its neighbours.
    capped = np.minimum(distance, 2 * OUTLINE) * (distance > 0.12 * cv2.dilate(distance, None) * (distance > OUTLINE))
    # A faint object falls into pieces, unless the weaker evidence between them counts too.
    faint = cv2.dilate(smooth(distance, 3), np.ones((7, 7))) < 10 * OUTLINE
    return (smooth(capped, 3) > OUTLINE) | (faint & (smooth(capped, 7) > FAINT))


def _separated(labels: np.ndarray, stats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each region that is two thick parts with a narrow neck, as objects that just touch are."""
    cv2, inside = opencv(), labels > 0
    depth = cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 3)
    deepest = np.zeros(len(stats), np.float32)
    np.maximum.at(deepest, labels[inside], depth[inside])
    depth /= np.maximum(deepest, MIN_DEPTH)[labels]
    cores = cv2.connectedComponents((depth > NECK).view(np.uint8))[1]
    thick, first = np.unique(cores[depth > THICK], return_index=True)
    several = np.bincount(labels[depth > THICK][first], minlength=len(stats)) > 1
    if not several.any():
        return labels, stats
    nearest = cv2.distanceTransformWithLabels((~np.isin(cores, thick)).view(np.uint8), cv2.DIST_L2, 3)[1]
    border = cv2.dilate(nearest.astype(np.float32), None) > nearest
    return regions(inside & ~(border & several[labels]))


def _shadows(seen: Comparison, labels: np.ndarray) -> np.ndarray:
    """Tell for each region whether it has the background's colour and a soft outline, as light and stains have."""
    cv2, inside = opencv(), labels > 0
    slope = cv2.magnitude(cv2.Sobel(seen.shade, -1, 1, 0), cv2.Sobel(seen.shade, -1, 0, 1)) / 8
    sharp = cv2.dilate(slope, None) > SHARP * means(labels, inside, np.abs(seen.shade - smooth(seen.shade, 31, ~inside)))[labels]
    soft, detail = means(labels, inside & grown(~inside, 3), sharp) < 0.6, means(labels, inside, seen.residual[3])
    return soft & (means(labels, inside, seen.colour) < OUTLINE) & (detail < 0.3)


def _ghosts(seen: Comparison, labels: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Tell for each region whether it is the place of a thing that was learnt as background, and has left."""
    rim = grown(free, 11) & (labels > 0)
    around = smooth(seen.frame[:3], 13, free, seen.frame[:3])[:, rim]
    now, before = (
        np.bincount(labels[rim], np.abs(residual(one[:, rim], around)).sum(0), labels.max() + 1)
        for one in (seen.frame, seen.expected)
    )
    return now < GHOST * before
