"""An object that was found in a photo or a frame."""

from dataclasses import dataclass, field
from typing import Any

from edge_cil_runtime.classify.classifier import Answer

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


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

    def to_dict(self) -> dict[str, Any]:
        followed = {} if self.id is None else {"id": self.id}
        return {"box": list(self.box), "label": self.label, "confidence": self.confidence, **followed}
