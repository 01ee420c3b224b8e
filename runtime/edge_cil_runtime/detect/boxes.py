"""Geometry of boxes. An array of them is [boxes, 4]: left, top, right and bottom."""

import numpy as np

SAME_OBJECT = 0.4  # of two boxes with a higher IoU than this, the weaker is suppressed
VOTER = 0.5  # a box with a higher IoU than this votes on where the stronger one lies


def sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the [boxes, others] areas that they share."""
    overlap = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    return overlap.clip(min=0).prod(-1)


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the [boxes, others] intersections over unions."""
    shared = intersections(boxes, others)
    return shared / np.maximum(sizes(boxes).prod(1)[:, None] + sizes(others).prod(1) - shared, 1e-12)


def suppress(boxes: np.ndarray, scores: np.ndarray, eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Non-maximum suppression with box voting. All boxes vote, but only the eligible ones can survive.

    Returns:
        The surviving rows, best first, and their voted boxes.
    """
    rows = np.flatnonzero(eligible)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    votes = (iou(boxes[rows], boxes) > VOTER) * scores**2
    voted = votes @ boxes / votes.sum(1, keepdims=True)
    overlaps, alive = iou(voted, voted), np.ones(len(rows), bool)
    for rank in range(len(rows)):
        if alive[rank]:
            alive[rank + 1 :] &= overlaps[rank, rank + 1 :] < SAME_OBJECT
    return rows[alive], voted[alive]
