"""From an embedding to class scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_cil_runtime.model.store import Arrays

SHRINKAGE = 0.25  # the identity's least share of the covariance
MANY_PHOTOS = 1600  # beyond this many, that share falls as the covariance's sampling error does
PRIOR_PHOTOS = 100  # with this many photos, the measured covariance gets half of its full share
LIFT = 0.5


def unit(vectors: Any) -> Any:
    return vectors / ((vectors * vectors).sum(-1)[..., None] + 1e-20) ** 0.5


def project(vectors: Any, matrix: Any) -> Any:
    # For one vector, BLAS would wake threads that then spin on the engine's cores.
    return np.einsum("d,cd->c", vectors, matrix) if vectors.ndim == 1 else vectors @ matrix.T


def random_features(directions: Any, projection: Any) -> Any:
    return project(directions, projection).clip(min=0)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Head:
    """The cosine to each class's prototype. Fields may be torch tensors instead, for the side-path's gradient."""

    prototypes: Any  # [classes, width]
    scale: Any = 1.0  # turns cosines into calibrated logits
    centre: Any = None  # [width]
    whitening: Any = None  # [width, width]
    lift: Any = None  # one more coordinate, the same for every embedding
    lifted: Any = None  # [classes]: that coordinate of each prototype
    projection: Any = None  # [features, width]: RanPAC's, whose ridge scores then stand in for the cosines
    readout: Any = None  # [classes, features]

    def cosines(self, embeddings: Any) -> Any:
        """[..., width] to [..., classes]."""
        directions = unit(embeddings)
        if self.readout is not None:
            return project(random_features(directions, self.projection), self.readout)
        if self.whitening is None:
            return project(directions, self.prototypes)
        white = project(directions - self.centre, self.whitening)
        length = ((white * white).sum(-1)[..., None] + self.lift**2) ** 0.5
        return (project(white, self.prototypes) + self.lift * self.lifted) / length

    def logits(self, embeddings: Any) -> Any:
        return self.scale * self.cosines(embeddings)

    def to_arrays(self) -> Arrays:
        return {name: np.asarray(value, np.float32) for name, value in vars(self).items() if value is not None}


def whitened_head(means: np.ndarray, scatter: np.ndarray, freedom: int) -> Head:
    """From the class means and within-class scatter of unit embeddings, and the scatter's degrees of freedom."""
    width = means.shape[1]
    shrinkage = SHRINKAGE * (MANY_PHOTOS / max(freedom, MANY_PHOTOS)) ** 0.5
    share = (1 - shrinkage) * freedom / (freedom + PRIOR_PHOTOS)
    covariance = scatter * np.float32(share * width / max(np.trace(scatter), 1e-6))
    covariance[np.diag_indices(width)] += 1 - share
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    centre = means.mean(0)
    white = (means - centre) @ whitening.T
    # Without the lift, a class that lies midway between others would have no direction from the centre.
    lift = LIFT * np.sqrt((white * white).sum(1).mean()) + 1e-6
    prototypes = unit(np.column_stack([white, np.full(len(white), lift, np.float32)]))
    return Head(prototypes[:, :-1], centre=centre, whitening=whitening, lift=lift, lifted=prototypes[:, -1])
