"""What a counter takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.found import Box, FoundObject

MAX_OBJECTS = 64  # in one zone of one frame

Classify = Callable[[Sequence[np.ndarray]], Sequence[Answer]]  # from RGB crops of any size
Framing = tuple[np.ndarray, Sequence[int]]  # an RGB crop, and its left and top in the zone
# It gives a named thing its verdict, from the first framing that passes. With none, the thing was not wholly seen.
Inspect = Callable[[Answer, Sequence[Framing]], Answer]
Direction = Literal["left", "right", "up", "down"]
Reason = Literal["empty", "mark", "brief", "no crossing"]


@dataclass(frozen=True, eq=False)
class View:
    """One classified picture of a thing."""

    crop: np.ndarray = field(repr=False)  # [height, width, 3] RGB
    box: Box
    time: float
    whole: bool  # False if the zone's edge or a neighbour cuts the thing
    answer: Answer = field(repr=False)


@dataclass(frozen=True, eq=False)
class Item:
    """One thing that passed."""

    id: int
    started: float  # seconds into the stream
    ended: float
    answer: Answer = field(repr=False)  # pooled over the views
    views: tuple[View, ...]  # the best comes first
    direction: Direction | None = None  # in which it crossed the line, if there is one
    reason: Reason | None = None  # why it was dropped, if it was

    @property
    def label(self) -> str | None:
        return self.answer.label

    @property
    def box(self) -> Box:
        return self.views[0].box

    @property
    def crop(self) -> np.ndarray:
        return self.views[0].crop


@dataclass(frozen=True)
class Step:
    """What one frame gave. Boxes are in the pixels of the picture that the counter was given."""

    objects: list[FoundObject] = field(default_factory=list)  # in view
    items: list[Item] = field(default_factory=list)  # to be reported now
    dropped: list[Item] = field(default_factory=list)  # these ended without being counted
    passes: int = 0  # of the backbone
    warning: str | None = None
    finding: float = 0.0  # the seconds that the background model took
    gap: float = 0.0  # the seconds before this frame, if things may have passed uncounted in them

    @property
    def answer(self) -> Answer | None:
        """The answer for the largest object in view that has one."""
        answered = [one for one in self.objects if one.answer]
        return max(answered, key=lambda one: area(one.box)).answer if answered else None


def area(box: Box) -> int:
    return (box[2] - box[0]) * (box[3] - box[1])
