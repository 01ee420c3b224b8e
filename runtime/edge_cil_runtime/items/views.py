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
FAMILIAR = 0.6  # a close crop that is less familiar than this is also classified with its surroundings
AS_FAMILIAR = 0.25  # a view is pooled unless another is this much more familiar
TRIM = 0.04  # of each side, for a closer view
WIDE = 1.6  # the side of the wide framing, in the longer side of the thing's box


@dataclass(frozen=True, eq=False)
class Candidate:
    """A picture of a thing that may be worth classifying. Classes may have been taught from close or wide photos."""

    crop: np.ndarray
    wide: np.ndarray | None
    box: Box
    time: float
    whole: bool
    answer: Answer | None = None  # a detector may have classified it already
    closer: bool = False  # classify it without its border; a second view of an unchanged thing adds nothing otherwise

    @property
    def close(self) -> np.ndarray:
        rows, columns = (int(TRIM * side * self.closer) for side in self.crop.shape[:2])
        return self.crop[rows : -rows or None, columns : -columns or None]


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
    def is_settled(self) -> bool:
        """Tell whether another view is unlikely to change the answer."""
        agreed = self.taken > 1 and len({one.answer.label for one in self.kept}) == 1
        return self.is_sure or agreed or self.taken >= MAX_VIEWS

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
        views = sorted(views, key=lambda one: -one.answer.familiarity)[:MAX_VIEWS]
        self.kept = [one for one in views if one.answer.familiarity > views[0].answer.familiarity - AS_FAMILIAR]
        self.answer = pool([one.answer for one in self.kept])
        self.waiting, self.taken, self.looked = None, self.taken + 1, view.time

    def is_empty(self, empty: str | None) -> bool:
        return self.answer is not None and says_empty(self.answer, empty)

    def as_object(self, box: Box) -> FoundObject:
        if self.answer is None:
            return FoundObject(box, None, 0.0, self.id)
        confidence = float(self.answer.probabilities.max(initial=0))
        return FoundObject(box, self.answer.label, confidence, self.id, self.answer)

    def as_item(self, ended: float, direction: Direction | None = None, reason: Reason | None = None) -> Item:
        assert self.answer is not None
        return Item(self.id, self.started, ended, self.answer, tuple(self.kept), direction, reason)


def cut_out(picture: np.ndarray, box: Box) -> np.ndarray:
    """Return a copy, so that it does not keep the frame in memory."""
    left, top, right, bottom = box
    return picture[top:bottom, left:right].copy()


def with_surroundings(picture: np.ndarray, box: Box, neighbours: Sequence[Box]) -> np.ndarray:
    """Return a square around a box. Neighbours are painted over, or a foreign part would be taken for one of them."""
    corners, size = np.reshape(box, (2, 2)), picture.shape[1::-1]
    side = np.minimum(round(WIDE * np.ptp(corners, axis=0).max()), size)
    origin = np.clip(corners.sum(0) // 2 - side // 2, 0, size - side)
    wide = cut_out(picture, (*origin, *(origin + side)))
    hidden = np.zeros(wide.shape[:2], bool)
    for one in (*neighbours, box):
        left, top, right, bottom = np.maximum(np.subtract(one, np.tile(origin, 2)), 0)
        hidden[top:bottom, left:right] = True
    ground = wide[::4, ::4][~hidden[::4, ::4]]
    hidden[top:bottom, left:right] = False
    wide[hidden] = np.median(ground, axis=0) if len(ground) else 128
    return wide


def look(candidates: Sequence[Candidate], classify: Classify, empty: str | None) -> tuple[list[View], int]:
    """Classify pictures, in at most two batches. Also return the backbone passes that it took."""
    passes = 0

    def answer(crops: dict[Candidate, np.ndarray]) -> dict[Candidate, Answer]:
        nonlocal passes
        answers = classify(list(crops.values())) if crops else []
        passes += sum(one.passes for one in answers)
        return dict(zip(crops, answers, strict=True))

    close = answer({one: one.close for one in candidates if one.answer is None})
    wider = {one: one.wide for one in close if one.wide is not None and close[one].familiarity < FAMILIAR}
    for one, wide in answer(wider).items():
        # The surroundings of a small foreign thing look empty, and that must not hide it.
        if not says_empty(wide, empty) or 2 * one.crop.size > wider[one].size:
            close[one] = max(close[one], wide, key=lambda framed: framed.familiarity)
    return [View(one.crop, one.box, one.time, one.whole, one.answer or close[one]) for one in candidates], passes


def says_empty(answer: Answer, empty: str | None) -> bool:
    return empty is not None and answer.label == empty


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
