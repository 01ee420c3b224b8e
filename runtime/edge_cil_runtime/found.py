"""An object that was found in a photo or a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edge_cil_runtime.classify.classifier import Answer

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


def to_box(fractions: Sequence[float], size: tuple[int, int]) -> Box:
    """Convert a box from fractions of a picture to its pixels. It is at least one pixel wide and high."""
    left, top, right, bottom = (round(float(one) * side) for one, side in zip(fractions, size * 2, strict=True))
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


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

    def moved(self, right: int, down: int) -> "FoundObject":
        """Return it with its box shifted by these pixels."""
        left, top, far, bottom = self.box
        return replace(self, box=(left + right, top + down, far + right, bottom + down))

    def to_dict(self) -> dict[str, Any]:
        followed = {} if self.id is None else {"id": self.id}
        return {"box": list(self.box), "label": self.label, "confidence": self.confidence, **followed}
