"""Fit a head to stored embeddings, and calibrate it by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from edge_cil_runtime.classify.heads import Head, softmax, unit, whitened_head

FOLDS = 3
CALIBRATION_PHOTOS = 1000
MAX_SCALE = 60.0
MAX_ADAPTED_SCALE = 25.0  # an adapter was trained on all its photos, so cross-validation overestimates it
MAX_NOISE_RATIO = 10.0  # classes that overlap more than this are mostly guessed, and no correction helps


@dataclass(frozen=True)
class Fit:
    """A head, with the photos that it was fitted to and one more head for each cross-validation fold."""

    head: Head
    embeddings: np.ndarray  # [photos, width], class by class, in the order given
    labels: np.ndarray  # [photos]
    folds: np.ndarray  # [photos]; -1 for the only photo of a class, which cannot be held out
    fold_heads: Sequence[Head]  # each was fitted without the photos of its fold

    @property
    def counts(self) -> np.ndarray:
        """The [classes] numbers of photos."""
        return np.bincount(self.labels)

    @cached_property
    def directions(self) -> np.ndarray:
        """The [photos, width] embeddings, scaled to length 1."""
        return unit(self.embeddings)

    @cached_property
    def means(self) -> np.ndarray:
        """The [classes, width] means of the directions."""
        return class_means(self.directions, self.labels, len(self.counts))

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """Return the [rows, classes] cosines of these photos, each under the head that was fitted without it."""
        cosines = np.empty((len(rows), self.labels[-1] + 1), np.float32)
        for fold, head in enumerate(self.fold_heads):
            chosen = self.folds[rows] == fold
            cosines[chosen] = head.cosines(self.embeddings[rows[chosen]])
        return cosines

    def sample(self, most: int) -> np.ndarray:
        """Return the rows of at most this many photos that can be held out, spread evenly over all of them."""
        rows = np.flatnonzero(self.folds >= 0)
        return rows[:: len(rows) // most + 1]

    def mistakes(self) -> int:
        """Count the photos that cross-validation gives to another class."""
        rows = np.flatnonzero(self.folds >= 0)
        return int((self.held_out(rows).argmax(1) != self.labels[rows]).sum())


def fit_head(classes: Sequence[np.ndarray], whiten: bool, first_pass: bool = True) -> Fit:
    """Fit a head to each class's [photos, width] embeddings. Nothing else affects it, so forgetting is exact."""
    # An adapter's head is compared with the first pass's on the same folds, so those must not depend on embeddings.
    embeddings, labels, folds = assign_folds(classes, by_similarity=first_pass)
    counts = np.bincount(labels)
    points = unit(embeddings) if whiten else embeddings
    means = class_means(points, labels, len(classes))
    residuals = [points[folds == fold] - means[labels[folds == fold]] for fold in range(FOLDS)]
    scatters = [fold.T @ fold if whiten else 0 for fold in residuals]
    scatter: np.ndarray = np.sum(scatters, axis=0)

    def without(fold: int) -> Head:
        held = labels[folds == fold]
        kept = (counts - np.bincount(held, minlength=len(classes))).astype(np.float32)[:, None]
        shift = -class_sums(residuals[fold], held, len(classes)) / kept
        if not whiten:
            return Head(unit(means + shift))
        remaining = scatter - scatters[fold] - shift.T @ (kept * shift)
        return whitened_head(means + shift, remaining, int(kept.sum()) - len(classes))

    head = whitened_head(means, scatter, len(labels) - len(classes)) if whiten else Head(unit(means))
    fit = Fit(head, embeddings, labels, folds, [without(fold) for fold in range(FOLDS)])
    return calibrate(_correct_for_class_size(fit) if whiten else fit, MAX_SCALE if first_pass else MAX_ADAPTED_SCALE)


def whitened(fit: Fit) -> Fit:
    """Return this fit if its head is whitened, else a whitened fit to the same photos."""
    if fit.head.whitening is not None:
        return fit
    return fit_head(np.split(fit.embeddings, np.cumsum(fit.counts)[:-1]), whiten=True)


def assign_folds(classes: Sequence[np.ndarray], by_similarity: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a `Fit`'s embeddings, labels and folds."""
    counts = np.array([len(embeddings) for embeddings in classes])
    labels = np.repeat(np.arange(len(classes)), counts)
    folds = np.concatenate(
        [group_similar(one, FOLDS) if by_similarity else np.arange(len(one)) % FOLDS for one in classes]
    )
    return np.concatenate(classes), labels, np.where(counts[labels] > 1, folds, -1)


def calibrate(fit: Fit, max_scale: float) -> Fit:
    """Give the head the scale of least held-out log-loss, under a weak prior. The loss is convex: bisect its slope."""
    rows = fit.sample(CALIBRATION_PHOTOS)
    cosines = fit.held_out(rows)
    right = cosines[np.arange(len(rows)), fit.labels[rows]].sum()
    prior = max(8.0, 4.2 * np.log(cosines.shape[1]))  # more classes need a sharper softmax
    low, high = 1.0, max_scale
    for _ in range(8):
        scale = (low * high) ** 0.5
        slope = scale * ((softmax(scale * cosines) * cosines).sum() - right) + 2 * np.log(scale / prior)
        low, high = (low, scale) if slope > 0 else (scale, high)
    return replace(fit, head=replace(fit.head, scale=(low * high) ** 0.5))


def class_sums(points: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return the [classes, width] sums of the points. The labels must be in ascending order."""
    bounds = np.searchsorted(labels, np.arange(classes + 1))
    return np.stack([points[start:end].sum(0) for start, end in pairwise(bounds)])


def class_means(points: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return the [classes, width] means of the points. The labels must be in ascending order, with none missing."""
    return class_sums(points, labels, classes) / np.bincount(labels)[:, None].astype(np.float32)


def group_similar(embeddings: np.ndarray, folds: int) -> np.ndarray:
    """Put similar photos in the same cross-validation fold, so that near-duplicates do not inflate accuracy."""
    offsets = unit(embeddings)
    offsets -= offsets.mean(0)
    order = np.argsort(offsets @ offsets[(offsets * offsets).sum(1).argmax()], kind="stable")
    return np.sort(np.arange(len(order)) % folds)[np.argsort(order)]


def _correct_for_class_size(fit: Fit) -> Fit:
    """Raise the cosines of classes with few photos to what they would be with as many as the others.

    Let r be a class's variance over the squared length of its true mean. The mean of n photos is noisy, so a new
    photo's cosine to it is about 1 / sqrt((1 + r) (1 + r / n)). The held-out cosines give r, and a gain of
    sqrt(1 + r / n) undoes the loss.
    """
    counts, rows = fit.counts, fit.sample(CALIBRATION_PHOTOS)
    if counts.min() == counts.max():
        return fit
    kept = np.stack([np.bincount(fit.labels[fit.folds != fold]) for fold in range(FOLDS)])
    cosine = max(1e-3, fit.held_out(rows)[np.arange(len(rows)), fit.labels[rows]].mean())
    inverse = np.mean(1 / kept[fit.folds[rows], fit.labels[rows]])
    root = (np.sqrt((1 - inverse) ** 2 + 4 * inverse / cosine**2) - 1 - inverse) / (2 * inverse)
    ratio = np.clip(root, 0, MAX_NOISE_RATIO)

    def corrected(head: Head, photos: np.ndarray) -> Head:
        gains = np.sqrt(1 + ratio / photos)
        return head.with_gains((gains / gains[fit.labels].mean()).astype(np.float32))

    return replace(fit, head=corrected(fit.head, counts), fold_heads=list(map(corrected, fit.fold_heads, kept)))
