"""Evidence that the scene has changed, and not the thing in it.

A run of burnt parts has the same image statistics as good parts in the dark, and one filter makes both look good. So a
stream is corrected only if several classes have changed alike, or if the background around the object has changed.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

# The next two are in nats of calibrated log-probability.
SEVERAL_CLASSES = 0.75  # the mean margin by which frames must rule out the best single class
MAX_MARGIN = 6.0  # the most that one frame adds, so that a few confident errors are not enough
STANDARD_ERRORS = 1.5
SIMILAR = 0.5  # a class is similar to a frame's best one if it has more than this fraction of that one's lead
LEAD_WHEN_LOSING = 0.1  # in a mixed stream, a class scores about average on other classes' frames

CELLS = 14  # a thumbnail's side; its outermost cells are the border
BORDER = np.pad(np.zeros((CELLS - 2, CELLS - 2), bool), 1, constant_values=True)
# These are differences of log brightness.
LEAST_PATTERN = 0.1  # a border with less variation could be any plain surface, such as the object's own
LEAST_OBJECT = 0.1  # the inside of the picture differs by this much when another object is in view
LEAST_GAIN = np.log(1.25)
MISMATCH = 0.3  # the fraction of its pattern by which a border may differ and still be the same background


def shows_several_classes(logits: np.ndarray) -> bool | None:
    """Whether no single class explains these [frames, classes] logits. None means that more frames are needed.

    Counting labels would not do, because one class under noise scatters over several. It does so by small margins or
    over similar classes, and neither counts for much here.
    """
    best = logits.max(1)
    margins = best - logits[:, logits.mean(0).argmax()]
    dissimilar = margins > (1 - SIMILAR) * (best - logits.mean(1))
    counted = np.minimum(margins, MAX_MARGIN) * dissimilar
    excess = counted.mean() - SEVERAL_CLASSES
    if abs(excess) <= STANDARD_ERRORS * counted.std() / np.sqrt(len(counted)):
        return None
    return None if excess > 0 and _one_class_stays_near(logits) else bool(excess > 0)


def _one_class_stays_near(logits: np.ndarray) -> bool:
    """Whether the best single class also scores above average on the frames that it loses, as their true class does."""
    single, average = logits.mean(0).argmax(), logits.mean(1)
    lead = (logits[:, single] - average) / (logits.max(1) - average)  # 1 where it wins, and 0 for an average class
    highest_mean = lead.mean() + STANDARD_ERRORS * lead.std() / np.sqrt(len(lead))
    return bool(highest_mean > SIMILAR and lead[logits.argmax(1) != single].mean() > LEAD_WHEN_LOSING)


def background_gains(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the [3, 1, 1] gains that restore a fixed camera's background, or None if there is no such evidence.

    The border of the picture counts as background if it keeps its pattern while the objects inside it change.
    """
    thumbnails = np.stack([_thumbnail(pixels) for pixels in (*before, *after)])
    reference = np.median(thumbnails[: len(before)], axis=0)
    changes = thumbnails - reference
    light = np.median(changes[:, BORDER], axis=1)  # [frames, 3]
    squared = (changes - light[:, None, None]).mean(-1) ** 2
    border, inside = np.sqrt(squared[:, BORDER].mean(1)), np.sqrt(squared[:, ~BORDER].mean(1))
    pattern = reference[BORDER].mean(-1).std()
    same_background = border < MISMATCH * pattern
    objects_change = (inside > np.maximum(LEAST_OBJECT, 2 * border))[same_background].any()
    if pattern < LEAST_PATTERN or same_background[len(before) :].mean() < 0.5 or not objects_change:
        return None
    change = np.median(light[len(before) :], axis=0)
    return np.exp(-change)[:, None, None] if np.abs(change).max() > LEAST_GAIN else None


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.log(np.asarray(Image.fromarray(pixels).resize((CELLS, CELLS), Image.Resampling.BOX)) + 0.5)
