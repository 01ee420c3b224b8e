"""Fitting a head to stored embeddings, and calibrating it on those that it was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from edge_cil_runtime.classify.heads import Head, random_features, softmax, unit, whitened_head

FOLDS = 3
CALIBRATION_PHOTOS = 1000
MAX_SCALE = 60.0
MAX_ADAPTED_SCALE = 25.0  # an adapter has been trained on its photos, so even held-out ones flatter it
RANDOM_FEATURES = 5000
RIDGES = 10.0 ** np.arange(-3, 2.1, 0.5)  # for features of about unit length
RIDGE_PHOTOS = 1500  # that the ridge is chosen on


@dataclass(frozen=True)
class Fit:
    head: Head
    embeddings: np.ndarray  # [photos, width], class by class
    labels: np.ndarray  # [photos]
    folds: np.ndarray  # [photos]; -1 for the only photo of its class
    fold_heads: Sequence[Head]

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """[rows, classes]: each photo's cosines under a head that has not seen it. Its fold must not be -1."""
        cosines = np.empty((len(rows), self.labels[-1] + 1), np.float32)
        for fold, head in enumerate(self.fold_heads):
            chosen = self.folds[rows] == fold
            cosines[chosen] = head.cosines(self.embeddings[rows[chosen]])
        return cosines

    def mistakes(self) -> int:
        rows = np.flatnonzero(self.folds >= 0)
        return int((self.held_out(rows).argmax(1) != self.labels[rows]).sum())


def fit_head(classes: Sequence[np.ndarray], whiten: bool, first_pass: bool = True) -> Fit:
    """`classes` holds each class's embeddings. The result depends on nothing else, so forgetting is exact."""
    embeddings, labels, folds = _deal([_by_likeness(one) for one in classes] if first_pass else classes)
    counts = np.bincount(labels)
    points = unit(embeddings) if whiten else embeddings
    means = class_sums(points, labels, len(classes)) / counts[:, None].astype(np.float32)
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
    return replace(fit, head=replace(head, scale=_best_scale(fit, MAX_SCALE if first_pass else MAX_ADAPTED_SCALE)))


def fit_ranpac_head(classes: Sequence[np.ndarray]) -> Fit:
    """RanPAC (McDonnell et al., 2023): ridge regression from a fixed random projection and a ReLU to the labels."""
    embeddings, labels, folds = _deal(classes)
    random = np.random.RandomState(0)  # numpy never changes this generator's sequence
    projection = random.normal(0, (2 / RANDOM_FEATURES) ** 0.5, (RANDOM_FEATURES, embeddings.shape[1])).astype("f")
    features = random_features(unit(embeddings), projection)
    targets = (labels[:, None] == np.arange(len(classes))).astype(np.float32)
    sample = slice(None, None, len(labels) // RIDGE_PHOTOS + 1)
    ridge, prototypes = _best_ridge(features[sample], targets[sample]), unit(targets.T @ embeddings)

    def without(fold: int) -> Head:
        readout = _ridge_readout(features[folds != fold], targets[folds != fold], ridge)
        return Head(prototypes, projection=projection, readout=readout)

    *fold_heads, head = map(without, range(FOLDS + 1))  # the last leaves nothing out
    fit = Fit(head, embeddings, labels, folds, fold_heads)
    return replace(fit, head=replace(head, scale=_best_scale(fit, MAX_SCALE)))


def class_sums(points: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """[classes, width], for ascending labels."""
    bounds = np.searchsorted(labels, np.arange(classes + 1))
    return np.stack([points[start:end].sum(0) for start, end in pairwise(bounds)])


def _by_likeness(embeddings: np.ndarray) -> np.ndarray:
    """In an order that deals like photos to one fold. A near twin among the others would flatter a held-out photo."""
    offsets = unit(embeddings) - unit(embeddings).mean(0)
    ranked = np.argsort(offsets @ offsets[(offsets * offsets).sum(1).argmax()], kind="stable")
    places = np.argsort(np.arange(len(ranked)) % FOLDS, kind="stable")
    return embeddings[ranked[np.argsort(places)]]


def _deal(classes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `Fit`'s embeddings, labels and folds."""
    counts = np.array([len(embeddings) for embeddings in classes])
    starts, labels = np.cumsum(counts) - counts, np.repeat(np.arange(len(classes)), counts)
    folds = np.where(counts[labels] > 1, (np.arange(len(labels)) - starts[labels]) % FOLDS, -1)
    return np.concatenate(classes), labels, folds


def _ridge_readout(features: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    """[classes, features], through the smaller of the two Gram matrices."""
    few = len(features) < features.shape[1]
    gram = features @ features.T if few else features.T @ features
    gram[np.diag_indices(len(gram))] += ridge
    weights = features.T @ np.linalg.solve(gram, targets) if few else np.linalg.solve(gram, features.T @ targets)
    return np.ascontiguousarray(weights.T)


def _best_ridge(features: np.ndarray, targets: np.ndarray) -> float:
    """The one of least leave-one-out error, which one eigendecomposition gives for them all."""
    values, vectors = np.linalg.eigh(features @ features.T)
    rotated, squares = vectors.T @ targets, vectors**2

    def error(ridge: float) -> float:
        inverse = 1 / (values.clip(min=0) + ridge)
        return float(np.square(vectors @ (inverse[:, None] * rotated) / (squares @ inverse)[:, None]).sum())

    return min(RIDGES.tolist(), key=error)


def _best_scale(fit: Fit, most: float) -> float:
    """The scale of least held-out log-loss, under a weak prior. The loss is convex, so bisect its slope."""
    rows = np.flatnonzero(fit.folds >= 0)
    rows = rows[:: len(rows) // CALIBRATION_PHOTOS + 1]
    cosines = fit.held_out(rows)
    right = cosines[np.arange(len(rows)), fit.labels[rows]].sum()
    prior = max(8.0, 4.2 * np.log(cosines.shape[1]))  # more rivals take a sharper softmax to outweigh
    low, high = 1.0, most
    for _ in range(8):
        scale = (low * high) ** 0.5
        slope = scale * ((softmax(scale * cosines) * cosines).sum() - right) + 2 * np.log(scale / prior)
        low, high = (low, scale) if slope > 0 else (scale, high)
    return (low * high) ** 0.5
