"""What users get for an image or a frame."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.unknowns import THRESHOLD


@dataclass(frozen=True)
class Candidate:
    label: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    source: str
    label: str | None  # None is unknown
    confidence: float  # that the first of `top` is right, given that the thing is known
    top: list[Candidate]
    familiarity: float  # 1 is like the class's own photos; below 0.5 is unknown
    passes: int
    latency_ms: float
    revision: int
    missed: bool | None = None  # whether it overran the budget, where there is one
    # Streams only:
    frame: int | None = None
    time: float | None = None
    age_ms: float | None = None
    drift: float | None = None
    adaptation: str | None = None

    @classmethod
    def of(cls, answer: Answer, source: str, top_k: int, seconds: float, budget_ms: float | None) -> "Prediction":
        best = np.argsort(-answer.probabilities, kind="stable")[:top_k]
        top = [Candidate(answer.names[index], float(answer.probabilities[index])) for index in best]
        return cls(
            source=source,
            label=top[0].label if answer.familiarity >= THRESHOLD else None,
            confidence=top[0].confidence if top else 0.0,
            top=top,
            familiarity=round(answer.familiarity, 4),
            passes=answer.passes,
            latency_ms=round(1000 * seconds, 3),
            revision=answer.revision,
            missed=None if budget_ms is None else 1000 * seconds > budget_ms,
        )

    def as_still(self) -> "Prediction":
        return replace(self, frame=None, time=None, age_ms=None, drift=None, adaptation=None)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None or name == "label"}
