"""Boxes as float arrays whose last axis is left, top, right and bottom, in pixels."""

import math

import numpy as np

from edge_cil_runtime.found import Box

EDGE = 0.01  # a box this near to the zone's edge, as a fraction of the zone, is cut by it


def extent(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 1)


def centre(box: np.ndarray) -> np.ndarray:
    return (box[..., :2] + box[..., 2:]) / 2


def moved(box: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return box + np.concatenate([shift, shift])


def union(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def covered(box: np.ndarray, by: np.ndarray) -> float:
    """Return the fraction of a box that lies within another."""
    overlap = np.minimum(box[2:], by[2:]) - np.maximum(box[:2], by[:2])
    return float(np.maximum(overlap, 0).prod() / extent(box).prod())


def clipped(box: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the part of a box within a zone of this width and height. At least one pixel is left."""
    low = np.minimum(np.maximum(box[:2], 0), size - 1)
    return np.concatenate([low, np.minimum(np.maximum(box[2:], low + 1), size)])


def rounded(box: np.ndarray) -> Box:
    left, top, right, bottom = (math.floor(side + 0.5) for side in box.tolist())
    return left, top, right, bottom


def cut_sides(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Tell for each side of each box whether the zone's edge cuts it."""
    return np.concatenate([boxes[..., :2] <= EDGE * size, boxes[..., 2:] >= (1 - EDGE) * size], -1)


def displacement(before: np.ndarray, after: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return how far an object has moved, going by the sides that the zone's edge does not cut."""
    weights = np.where(cut_sides(before, size) | cut_sides(after, size), 1e-3, 1)
    shifts = (after - before) * weights
    return (shifts[..., :2] + shifts[..., 2:]) / (weights[..., :2] + weights[..., 2:])
