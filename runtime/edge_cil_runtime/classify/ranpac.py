"""RanPAC (McDonnell et al., 2023): ridge regression from a fixed random projection and a ReLU to the labels.

It is here to be compared with. Only a model that was trained with `--method ranpac` uses it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_cil_runtime.classify.fitting import FOLDS, MAX_SCALE, Fit, assign_folds, calibrate
from edge_cil_runtime.classify.heads import Head, project, unit

RANDOM_FEATURES = 5000
RIDGES = 10.0 ** np.arange(-3, 2.1, 0.5)  # for features of about unit length
RIDGE_PHOTOS = 1500  # the ridge is chosen on at most this many photos


@dataclass(frozen=True)
class RanPacHead(Head):
    """Its ridge scores take the place of cosines. The prototypes serve only to tell which classes are alike."""

    projection: Any = None  # [features, width]
    readout: Any = None  # [classes, features]

    def cosines(self, embeddings: Any) -> Any:
        return project(project(unit(embeddings), self.projection).clip(min=0), self.readout)


def fit_ranpac_head(classes: Sequence[np.ndarray]) -> Fit:
    """Fit RanPAC's head to each class's [photos, width] embeddings."""
    embeddings, labels, folds = assign_folds(classes, by_similarity=False)
    random = np.random.RandomState(0)  # numpy never changes this generator's sequence
    projection = random.normal(0, (2 / RANDOM_FEATURES) ** 0.5, (RANDOM_FEATURES, embeddings.shape[1])).astype("f")
    features = project(unit(embeddings), projection).clip(min=0)
    targets = (labels[:, None] == np.arange(len(classes))).astype(np.float32)
    sample = slice(None, None, len(labels) // RIDGE_PHOTOS + 1)
    ridge, prototypes = _best_ridge(features[sample], targets[sample]), unit(targets.T @ embeddings)

    def without(fold: int) -> Head:
        readout = _ridge_readout(features[folds != fold], targets[folds != fold], ridge)
        return RanPacHead(prototypes, projection=projection, readout=readout)

    *fold_heads, head = map(without, range(FOLDS + 1))  # the last one leaves nothing out
    return calibrate(Fit(head, embeddings, labels, folds, fold_heads), MAX_SCALE)


def _ridge_readout(features: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    """Return the [classes, features] weights, solved through the smaller of the two Gram matrices."""
    few = len(features) < features.shape[1]
    gram = features @ features.T if few else features.T @ features
    gram[np.diag_indices(len(gram))] += ridge
    weights = features.T @ np.linalg.solve(gram, targets) if few else np.linalg.solve(gram, features.T @ targets)
    return np.ascontiguousarray(weights.T)


def _best_ridge(features: np.ndarray, targets: np.ndarray) -> float:
    """Return the ridge of least leave-one-out error. One eigendecomposition gives the errors of all of them."""
    values, vectors = np.linalg.eigh(features @ features.T)
    rotated, squares = vectors.T @ targets, vectors**2

    def error(ridge: float) -> float:
        inverse = 1 / (values.clip(min=0) + ridge)
        return float(np.square(vectors @ (inverse[:, None] * rotated) / (squares @ inverse)[:, None]).sum())

    return min(RIDGES.tolist(), key=error)
