"""Chooses a few good pictures of one thing, and pools their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import softmax
from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.items.item import Classify, Direction, Framing, Inspect, Item, Reason, View, area
from edge_cil_runtime.items.verdicts import score_of, with_verdict

MAX_VIEWS = 3  # that are pooled
SURE = 0.9  # the confidence at which further views are not worth their passes
GROWN = 1.5  # a view is out of date when the thing's box has become this many times as large
FAMILIAR = 0.6  # a close crop that is less familiar than this is also classified with its surroundings
AS_FAMILIAR = 0.25  # a view is pooled unless another is this much more familiar
TRIM = 0.04  # of each side, for a closer view
MARGIN = 0.08  # of a box's longer side, which stays around it when it is inspected alone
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
    corner: tuple[int, int] = (0, 0)  # the left and top of `wide`
    resting: bool = False  # it lies still, so no more of it will come into view

    @property
    def close(self) -> np.ndarray:
        rows, columns = (int(TRIM * side * self.closer) for side in self.crop.shape[:2])
        return self.crop[rows : -rows or None, columns : -columns or None]

    @property
    def framings(self) -> list[Framing] | None:
        """What to inspect. None means that a detector's crop or an earlier picture of it was enough."""
        close = self.crop, self.box[:2]
        if self.wide is None:
            return [close] if self.resting else None if self.whole else []
        wide = self.wide, self.corner
        if not self.whole:
            return [wide] if self.resting else []
        return [wide, (_isolated(self.wide, np.subtract(self.box, self.corner * 2)), self.corner), close]


class Views:
    """One thing's best views so far."""

    def __init__(self, id: int, started: float) -> None:
        self.id, self.started = id, started
        self.kept: list[View] = []  # the best comes first
        self.answer: Answer | None = None
        self.waiting: Candidate | None = None  # the best picture since the last one that was classified
        self.inspected: list[View] = []  # the worst comes first
        self.taken = 0
        self.looked = -np.inf  # the time of the last view

    @property
    def is_sure(self) -> bool:
        return self.answer is not None and is_sure(self.answer)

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
        # Pooling leaves out a view that is less familiar, which may be the one that shows a defect.
        inspected = [one for one in (view, *self.inspected) if one.answer.inspection and one.whole == best.whole]
        inspected = [one for one in inspected if GROWN * area(one.box) >= area(best.box)]
        self.inspected = sorted(inspected, key=score_of, reverse=True)[:MAX_VIEWS]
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
        answer = with_verdict(self.answer, self.inspected, box)
        return FoundObject(box, answer.label, confidence, self.id, answer)

    def as_item(self, ended: float, direction: Direction | None = None, reason: Reason | None = None) -> Item:
        assert self.answer is not None
        shown = [one for one in self.inspected[:1] if score_of(one) > 1]  # a reject's picture shows its defect
        views = tuple(dict.fromkeys([*shown, *self.kept]))
        answer = with_verdict(self.answer, self.inspected, views[0].box)
        return Item(self.id, self.started, ended, answer, views, direction, reason)


def cut_out(picture: np.ndarray, box: Box) -> np.ndarray:
    """Return a copy, so that it does not keep the frame in memory."""
    left, top, right, bottom = box
    return picture[top:bottom, left:right].copy()


def with_surroundings(picture: np.ndarray, box: Box, neighbours: Sequence[Box]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return a square around a box, and its left and top.

    Neighbours are painted over, or a foreign part would be taken for one of them.
    """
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
    return wide, (int(origin[0]), int(origin[1]))


def look(
    candidates: Sequence[Candidate], classify: Classify, empty: str | None, inspect: Inspect | None = None
) -> tuple[list[View], int]:
    """Classify pictures, in at most two batches, and inspect them. Also return the backbone passes that it took."""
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
    close |= {one: one.answer for one in candidates if one.answer}
    for one, named in close.items():
        if inspect and (framings := one.framings) is not None:
            close[one] = inspect(named, framings)
            passes += close[one].passes - named.passes
    return [View(one.crop, one.box, one.time, one.whole, close[one]) for one in candidates], passes


def _isolated(wide: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Paint over all but a box and its margin, for a product that was taught on a plainer background."""
    margin = round(MARGIN * (box[2:] - box[:2]).max())
    left, top, right, bottom = np.maximum(box + margin * np.array([-1, -1, 1, 1]), 0)
    around = np.ones(wide.shape[:2], bool)
    around[top:bottom, left:right] = False
    isolated, ground = wide.copy(), wide[::4, ::4][around[::4, ::4]]
    isolated[around] = np.median(ground, axis=0) if len(ground) else 128
    return isolated


def is_sure(answer: Answer) -> bool:
    return answer.label is not None and bool(answer.probabilities.max() >= SURE)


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
