"""Chooses a few good pictures of one thing, and pools their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import softmax
from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.items.item import Classify, Direction, Item, Reason, View, area

MAX_VIEWS = 3  # that are pooled
SURE = 0.9  # the confidence at which further views are not worth their passes
GROWN = 1.5  # a view is out of date when the thing's box has become this many times as large


@dataclass(frozen=True, eq=False)
class Candidate:
    """A picture of a thing that may be worth classifying."""

    crop: np.ndarray
    box: Box
    time: float
    whole: bool
    answer: Answer | None = None  # a detector may have classified it already

    @classmethod
    def cut(cls, picture: np.ndarray, box: Box, time: float, whole: bool, answer: Answer | None = None) -> "Candidate":
        left, top, right, bottom = box
        return cls(picture[top:bottom, left:right].copy(), box, time, whole, answer)


class Views:
    """One thing's best views so far."""

    def __init__(self, id: int, started: float) -> None:
        self.id, self.started = id, started
        self.kept: list[View] = []  # the best comes first
        self.answer: Answer | None = None
        self.waiting: Candidate | None = None  # the best picture since the last one that was classified
        self.taken = 0
        self.looked = -np.inf  # the time of the last view

    @property
    def is_sure(self) -> bool:
        return bool(self.answer and self.answer.label is not None and self.answer.probabilities.max() >= SURE)

    @property
    def has_whole(self) -> bool:
        return bool(self.kept and self.kept[0].whole)

    def is_improved_by(self, box: Box) -> bool:
        """Tell whether a whole view of this box would be clearly better than those so far."""
        return not self.has_whole or area(box) > GROWN * area(self.kept[0].box)

    def wants(self, box: Box, whole: bool) -> bool:
        """Tell whether a picture should be kept waiting, in case the thing leaves before a good one is classified."""
        best = self.waiting or (self.kept[0] if self.kept else None)
        return best is None or (whole, area(box)) > (best.whole, area(best.box))

    def add(self, view: View) -> None:
        # Answers of different revisions have different classes.
        views = [view, *(one for one in self.kept if one.answer.revision == view.answer.revision)]
        best = max(views, key=lambda one: (one.whole, area(one.box)))
        views = [one for one in views if one.whole == best.whole and GROWN * area(one.box) >= area(best.box)]
        self.kept = sorted(views, key=lambda one: -one.answer.familiarity)[:MAX_VIEWS]
        self.answer = pool([one.answer for one in self.kept])
        self.waiting = None
        self.taken, self.looked = self.taken + 1, view.time

    def is_empty(self, empty: str | None) -> bool:
        return empty is not None and self.answer is not None and self.answer.label == empty

    def as_object(self, box: Box) -> FoundObject:
        if self.answer is None:
            return FoundObject(box, None, 0.0, self.id)
        return FoundObject(
            box, self.answer.label, float(self.answer.probabilities.max(initial=0)), self.id, self.answer
        )

    def as_item(self, ended: float, direction: Direction | None = None, reason: Reason | None = None) -> Item:
        assert self.answer is not None
        return Item(self.id, self.started, ended, self.answer, tuple(self.kept), direction, reason)


def look(candidates: Sequence[Candidate], classify: Classify) -> tuple[list[View], int]:
    """Classify pictures in one batch. Also return the backbone passes that it took."""
    crops = [one.crop for one in candidates if one.answer is None]
    answers = list(classify(crops)) if crops else []
    fresh = iter(answers)
    views = [View(one.crop, one.box, one.time, one.whole, one.answer or next(fresh)) for one in candidates]
    return views, sum(answer.passes for answer in answers)


def pool(answers: Sequence[Answer]) -> Answer:
    """Average the log probabilities. Views of one thing are not independent, so their evidence is not added up."""
    if len(answers) == 1 or not answers[0].names:
        return answers[0]
    return replace(
        answers[0],
        probabilities=softmax(np.log(np.array([one.probabilities for one in answers]) + 1e-9).mean(0)),
        familiarity=float(np.mean([one.familiarity for one in answers])),
        passes=sum(one.passes for one in answers),
    )
