"""A label that follows a real change by its third frame, and holds through anything briefer or fainter."""

from dataclasses import replace

import numpy as np

from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.classify.unknowns import THRESHOLD

FRAMES = 3
FAINT = 0.2  # what a frame counts for when it barely disagrees, and shows much the same scene
SAME_SCENE = 0.9  # the cosine between embeddings
CLEAR_RATIO = 3.0
CLEAR_FAMILIARITY = 0.1


class Smoother:
    def __init__(self) -> None:
        self._held: tuple[Prediction, np.ndarray] | None = None  # the last frame that agreed with the label
        self._against = 0.0

    def reset(self) -> None:
        self._held = None

    def settle(self, prediction: Prediction, embedding: np.ndarray) -> Prediction:
        direction = unit(embedding)
        if self._held and self._held[0].revision == prediction.revision and self._held[0].label != prediction.label:
            held, scene = self._held
            self._against += 1 if direction @ scene < SAME_SCENE or _clearly_differs(prediction, held.label) else FAINT
            if self._against < FRAMES - 1e-6:
                return with_verdict(prediction, held)
        self._held, self._against = (prediction, direction), 0.0
        return prediction


def with_verdict(prediction: Prediction, other: Prediction) -> Prediction:
    """This frame's record, saying what the other says."""
    return replace(prediction, **{name: getattr(other, name) for name in ("label", "confidence", "top", "familiarity")})


def _clearly_differs(prediction: Prediction, label: str | None) -> bool:
    if label is None or prediction.label is None:
        return abs(prediction.familiarity - THRESHOLD) > CLEAR_FAMILIARITY
    left = next((candidate.confidence for candidate in prediction.top if candidate.label == label), None)
    return prediction.confidence > CLEAR_RATIO * (0 if left is None else left)
