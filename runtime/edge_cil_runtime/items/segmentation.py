"""From each pixel's distance to the background, to the regions that are objects.

`labels` numbers each pixel's region, with 0 for none. A test of regions gives one flag for each number.
"""

import numpy as np

from edge_cil_runtime.items.background import Comparison
from edge_cil_runtime.items.marks import Marks
from edge_cil_runtime.items.planes import DARK, brightness, grown, means, regions, residual, smooth
from edge_cil_runtime.sources.opencv import opencv

# Squared distances from the background, in variances.
OUTLINE = 8.0  # over 3 by 3 pixels
FAINT = 6.0  # over 7 by 7 pixels
CORE, MIN_CORE = 20.0, 10  # an object has this many pixels at that distance
SPECK = 5  # a rough belt has dark and bright specks, so a grey object on it must be up to this many times as large
BLEED = 0.12  # a pixel with less than this fraction of its neighbour's distance shows only that neighbour's blur

NECK, THICK = 0.4, 0.65  # fractions of a region's greatest depth: a narrow neck, and a part that is worth cutting off
MIN_DEPTH = 8  # pixels; thinner regions are judged as if they were this deep
SHARP = 0.35  # an outline is sharp where the brightness changes by this fraction of its contrast in one pixel
MOSTLY = 0.6  # of an object's outline is sharp
MORE_DETAIL = 0.3  # the log ratio; no shadow adds this much
PATTERN = 0.02  # the least roughness of log brightness that can be seen through a shadow
GHOST = 0.5  # a region is vacated if it is this much nearer to its surroundings than the background there is


def segment(seen: Comparison, marks: Marks | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, each region's x, y, width, height and area, and whether it is an object."""
    labels, stats = regions(_foreground(seen.distance))
    if marks and len(stats) > 1:
        labels, stats = regions(marks.trim(labels > 0))
    if len(stats) > 1:
        labels, stats = _separated(labels, stats)
    real = np.bincount(labels[seen.distance > CORE], minlength=len(stats)) >= MIN_CORE
    real[0] = False
    colourless = real & (means(labels, labels > 0, seen.colour) < OUTLINE)
    if colourless.any():
        speck = stats[:, 4] < MIN_CORE * np.minimum(means(labels, labels > 0, seen.roughness) ** 0.5, SPECK)
        real &= ~(colourless & (speck | _soft(seen, labels) | _transparent(seen, labels)))
    return labels, stats, real


def ghosts(seen: Comparison, labels: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Tell for each region whether it is the place of a thing that was learnt as background, and has left."""
    rim = np.flatnonzero(grown(free, 11) & (labels > 0))

    def contrast(frame: np.ndarray) -> np.ndarray:
        own, around = (one.reshape(3, -1)[:, rim] for one in (frame, smooth(frame, 13, free, frame)))
        return np.bincount(labels.ravel()[rim], np.abs(residual(own, around)).sum(0), labels.max() + 1)

    return contrast(seen.frame[:3]) < GHOST * contrast(seen.expected[:3])


def _foreground(distance: np.ndarray) -> np.ndarray:
    cv2 = opencv()
    # Blur spreads a strong object beyond its outline, and would join it to its neighbours.
    own = (distance <= OUTLINE) | (distance > BLEED * cv2.dilate(distance, None))
    capped = np.minimum(distance, 2 * OUTLINE) * own
    # A faint object falls into pieces, unless the weaker evidence between them counts too.
    faint = ~grown(smooth(distance, 3) > 10 * OUTLINE, 7)
    return (smooth(capped, 3) > OUTLINE) | (faint & (smooth(capped, 7) > FAINT))


def _separated(labels: np.ndarray, stats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each region that is two thick parts with a narrow neck, as objects that just touch are."""
    cv2, inside = opencv(), labels > 0
    depth = cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 3)
    deepest = np.full(len(stats), MIN_DEPTH, np.float32)
    np.maximum.at(deepest, labels[inside], depth[inside])
    depth /= deepest[labels]
    cores = cv2.connectedComponents((depth > NECK).view(np.uint8))[1]
    thick, first = np.unique(cores[depth > THICK], return_index=True)
    several = np.bincount(labels[depth > THICK][first], minlength=len(stats)) > 1
    if not several.any():
        return labels, stats
    nearest = cv2.distanceTransformWithLabels((~np.isin(cores, thick)).view(np.uint8), cv2.DIST_L2, 3)[1]
    border = cv2.dilate(nearest.astype(np.float32), None) > nearest
    return regions(inside & ~(border & several[labels]))


def _soft(seen: Comparison, labels: np.ndarray) -> np.ndarray:
    """Tell for each region whether it has a soft outline and no detail of its own, as shadows and stains have."""
    cv2, inside = opencv(), labels > 0
    slope = cv2.magnitude(cv2.Sobel(seen.shade, -1, 1, 0), cv2.Sobel(seen.shade, -1, 0, 1)) / 8
    contrast = means(labels, inside, np.abs(seen.shade - smooth(seen.shade, 31, ~inside)))
    sharp = means(labels, inside & grown(~inside, 3), cv2.dilate(slope, None) > SHARP * contrast[labels])
    return (sharp < MOSTLY) & (means(labels, inside, seen.residual[3]) < MORE_DETAIL)


def _transparent(seen: Comparison, labels: np.ndarray) -> np.ndarray:
    """Tell for each region whether the background's pattern shows through it, as it does through a hard shadow."""
    interior, level = ~grown(labels == 0, 7), np.log(brightness(seen.expected) + DARK)
    pattern, change = (means(labels, interior, np.abs(one - smooth(one, 3))) for one in (level, seen.shade))
    return (pattern > PATTERN) & (change < pattern / 2)
