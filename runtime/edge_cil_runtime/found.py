"""An object that was found in a photo or a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.inspection.verdict import Verdict, VerdictFields, verdict_fields

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


def to_box(fractions: Sequence[float], size: tuple[int, int]) -> Box:
    """Convert a box from fractions of a picture to its pixels. It is at least one pixel wide and high."""
    left, top, right, bottom = (round(float(one) * side) for one, side in zip(fractions, size * 2, strict=True))
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def placed(answer: Answer, corner: Sequence[int], source_size: tuple[int, int] | None = None) -> Answer:
    """Return the answer to a crop, with its verdict in the pixels of the picture in which the crop has this corner."""
    verdict = answer.inspection
    return (
        replace(answer, inspection=verdict.moved(corner[0], corner[1], source_size))
        if isinstance(verdict, Verdict)
        else answer
    )


@dataclass(frozen=True)
class FoundObject:
    """One entry of a result's `objects`.

    Example:
        >>> [(one.label, one.box) for one in model.predict("tray.jpg").objects]
        [('hazelnut', (40, 62, 118, 131)), (None, (210, 80, 300, 122))]
    """

    box: Box
    label: str | None  # None means unknown
    confidence: float
    id: int | None = None  # in a stream, it stays the same while the object is followed
    answer: Answer | None = field(default=None, compare=False, repr=False)  # the classifier's answer to its crop
    certainty: float = field(default=1.0, compare=False, repr=False)  # the detector's, that it is an object at all

    @property
    def inspected(self) -> VerdictFields:
        """Its `defect`, `anomaly_score` and `defects`, if the model inspects."""
        return verdict_fields([self.answer.inspection] if self.answer else [])

    def moved(self, right: int, down: int, source_size: tuple[int, int] | None = None) -> "FoundObject":
        """Return it with its box shifted by these pixels."""
        left, top, far, bottom = self.box
        answer = self.answer and placed(self.answer, (right, down), source_size)
        return replace(self, box=(left + right, top + down, far + right, bottom + down), answer=answer)

    def to_dict(self) -> dict[str, Any]:
        followed = {} if self.id is None else {"id": self.id}
        return {
            "box": list(self.box),
            "label": self.label,
            "confidence": self.confidence,
            **followed,
            **self.inspected.to_dict(),
        }
