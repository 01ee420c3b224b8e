"""How familiar an embedding is: its angle to the nearest class, against the angles of that class's own photos."""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.classify.fitting import class_sums
from edge_cil_runtime.classify.heads import project, unit

THRESHOLD = 0.5  # a familiarity below this is unknown
PRIOR_ANGLE = np.pi / 4  # counts as one photo, so that a few similar ones do not make a class too narrow
REACH = 0.36  # a class reaches this far from its typical angle towards a right angle


@dataclass(frozen=True)
class Unknowns:
    directions: np.ndarray  # [classes, width]
    typical: np.ndarray  # [classes]: the angle of a typical photo
    limit: np.ndarray  # [classes]: the angle at which the class ends
    background: np.ndarray  # [pictures, width]: the directions of pictures that show nothing

    def familiarity(self, embedding: np.ndarray) -> float:
        """1 for a typical photo of a class, THRESHOLD at the class's limit, and down to 0 beyond it."""
        direction = unit(embedding)
        cosines = project(direction, self.directions)
        nearest = cosines.argmax()
        angle, empty = _angle(cosines[nearest]), _angle(project(direction, self.background).max())
        typical, limit = self.typical[nearest], self.limit[nearest]
        # A class ends early where the picture is more like an empty one, unless its own photos are, too.
        room = (min(limit, max(empty, typical)) - angle) / (limit - typical)
        return float(np.clip(THRESHOLD + (1 - THRESHOLD) * room, 0, 1))


def fit_unknowns(embeddings: np.ndarray, labels: np.ndarray, background: np.ndarray) -> Unknowns:
    counts, directions = np.bincount(labels), unit(embeddings)
    sums = class_sums(directions, labels, len(counts))
    to_the_others = _angle((unit(sums[labels] - directions) * directions).sum(1))
    spread = np.bincount(labels, to_the_others) / counts
    measured = counts > 1
    pooled = np.median(spread[measured]) if measured.any() else PRIOR_ANGLE
    prior = max(pooled, PRIOR_ANGLE)
    typical = np.minimum(((counts - 1) * np.maximum(spread, pooled) + prior) / counts, 0.45 * np.pi)
    limit = np.minimum(2 * typical, typical + REACH * (np.pi / 2 - typical))
    return Unknowns(unit(sums), typical.astype(np.float32), limit.astype(np.float32), unit(background))


def _angle(cosines: np.ndarray) -> np.ndarray:
    return np.arccos(np.clip(cosines, -1, 1))
