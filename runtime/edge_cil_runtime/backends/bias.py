"""Removing the systematic part of an int8 engine's error.

Quantisation shifts the embeddings of similar pictures in the same direction. A class that was embedded by the engine
that answers would then beat an equal class that was trained in float, or taught on another engine. So every int8
engine's embeddings are mapped back towards torch's, and all stored embeddings stay comparable.
"""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from edge_cil_runtime.model.store import serialise

RIDGE = 1.5  # relative to the mean squared distance of a sample from the samples' mean
LEAST_SPREAD = 0.05  # near-identical samples count as spread by this fraction of their squared length


@dataclass(frozen=True)
class Bias:
    """An engine's expected error, as a linear function of its embedding."""

    slope: np.ndarray  # [width, width]
    offset: np.ndarray  # [width]

    @classmethod
    def fit(cls, found: np.ndarray, expected: np.ndarray) -> "Bias":
        """Fit a ridge regression to the engine's and torch's [pictures, width] embeddings of the same pictures."""
        found, errors = found.astype(np.float64), found.astype(np.float64) - expected
        centred = found - found.mean(0)
        gram = centred @ centred.T
        spread = max(np.trace(gram), LEAST_SPREAD * np.square(found).sum()) / len(found)
        slope = np.linalg.solve(gram + RIDGE * spread * np.eye(len(gram)), errors - errors.mean(0)).T @ centred
        return cls(slope.astype(np.float32), (errors.mean(0) - slope @ found.mean(0)).astype(np.float32))

    @classmethod
    def from_bytes(cls, content: bytes) -> "Bias":
        return cls(**safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        return serialise(vars(self))

    def remove(self, embeddings: np.ndarray) -> np.ndarray:
        # Unlike BLAS, einsum wakes no threads, and gives a row the same result in any batch.
        return embeddings - np.einsum("bd,cd->bc", embeddings, self.slope) - self.offset
