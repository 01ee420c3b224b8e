"""Names each detection from two opinions: the classifier's on its crop, and the detector's own heat maps."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import softmax

EVEN_SCORE, SCORE_SCALE = 0.4, 0.1  # the detector's score at even odds, and the step that multiplies the odds by e
HEAT_GAIN = 8.0  # turns class heat into logits


def certainty(score: float) -> float:
    """Map the detector's score to 0..1."""
    return 0.5 + 0.5 * math.tanh((score - EVEN_SCORE) / SCORE_SCALE / 2)


def score_at(certainty: float) -> float:
    return EVEN_SCORE + SCORE_SCALE * math.log(certainty / (1 - certainty))


def blend(answer: Answer, class_scores: np.ndarray, boxed: Sequence[int]) -> Answer:
    """Divide again the probability of the `boxed` classes. Classes that were taught without boxes keep theirs."""
    probabilities = answer.probabilities.copy()
    logits = np.log(probabilities[boxed] + 1e-12) + HEAT_GAIN * class_scores
    probabilities[boxed] = probabilities[boxed].sum() * softmax(logits)
    return replace(answer, probabilities=probabilities)
