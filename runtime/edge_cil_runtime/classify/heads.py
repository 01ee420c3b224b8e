"""Heads turn an embedding into class scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_cil_runtime.model.store import Arrays

SHRINKAGE = 0.25  # how far the covariance is shrunk towards the identity, up to MANY_PHOTOS
MANY_PHOTOS = 1600  # with more photos than this, the shrinkage falls in step with the sampling error
PRIOR_PHOTOS = 100  # with this many photos, the measured covariance gets half of its full weight
LIFT = 0.5  # the extra coordinate, as a fraction of the typical distance from a class to the centre


def unit(vectors: Any) -> Any:
    """Scale each vector to length 1."""
    return vectors / ((vectors * vectors).sum(-1)[..., None] + 1e-20) ** 0.5


def project(vectors: Any, matrix: Any) -> Any:
    """Return the dot product of each vector with each row of the matrix."""
    # For one vector, BLAS would wake threads that then spin on the engine's cores.
    return np.einsum("d,cd->c", vectors, matrix) if vectors.ndim == 1 else vectors @ matrix.T


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Head:
    """Scores each class by the cosine to its prototype. The fields are numpy arrays, or torch tensors for gradients."""

    prototypes: Any  # [classes, width]
    scale: Any = 1.0  # turns cosines into calibrated logits
    centre: Any = None  # [width]
    whitening: Any = None  # [width, width]
    lift: Any = None  # an extra coordinate that is the same for every embedding
    lifted: Any = None  # [classes]: that coordinate of each prototype

    def cosines(self, embeddings: Any) -> Any:
        """Map [..., width] embeddings to [..., classes] scores."""
        directions = unit(embeddings)
        if self.whitening is None:
            return project(directions, self.prototypes)
        white = project(directions - self.centre, self.whitening)
        length = ((white * white).sum(-1)[..., None] + self.lift**2) ** 0.5
        return (project(white, self.prototypes) + self.lift * self.lifted) / length

    def logits(self, embeddings: Any) -> Any:
        return self.scale * self.cosines(embeddings)

    def similarities(self, label: int) -> np.ndarray:
        """Return the [classes] cosines between one class's prototype and every prototype."""
        directions = unit(self.prototypes if self.lifted is None else np.column_stack([self.prototypes, self.lifted]))
        return project(directions[label], directions)

    def with_gains(self, gains: np.ndarray) -> "Head":
        """Return a whitened head whose cosines are multiplied by these [classes] factors."""
        return replace(self, prototypes=self.prototypes * gains[:, None], lifted=self.lifted * gains)

    def to_arrays(self) -> Arrays:
        return {name: np.asarray(value, np.float32) for name, value in vars(self).items() if value is not None}


def inverse_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor.

    numpy has no triangular inverse, and works in double precision. Matrix products on halves are many times faster.
    """
    if len(matrix) <= 96:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half, inverse = len(matrix) // 2, np.zeros_like(matrix)
    inverse[:half, :half] = top = inverse_cholesky(matrix[:half, :half])
    below = matrix[half:, :half] @ top.T
    inverse[half:, half:] = bottom = inverse_cholesky(matrix[half:, half:] - below @ below.T)
    inverse[half:, :half] = -bottom @ (below @ top)
    return inverse


def whitened_head(means: np.ndarray, scatter: np.ndarray, freedom: int) -> Head:
    """Build a head from the class means of unit embeddings, their within-class scatter and its degrees of freedom."""
    width = means.shape[1]
    shrinkage = SHRINKAGE * (MANY_PHOTOS / max(freedom, MANY_PHOTOS)) ** 0.5
    weight = (1 - shrinkage) * freedom / (freedom + PRIOR_PHOTOS)
    covariance = scatter * np.float32(weight * width / max(np.trace(scatter), 1e-6))
    covariance[np.diag_indices(width)] += 1 - weight
    whitening = inverse_cholesky(covariance)
    centre = means.mean(0)
    white = (means - centre) @ whitening.T
    # Without the lift, a class that lies midway between others would have no direction from the centre.
    lift = LIFT * np.sqrt((white * white).sum(1).mean()) + 1e-6
    prototypes = unit(np.column_stack([white, np.full(len(white), lift, np.float32)]))
    return Head(prototypes[:, :-1], centre=centre, whitening=whitening, lift=lift, lifted=prototypes[:, -1])
