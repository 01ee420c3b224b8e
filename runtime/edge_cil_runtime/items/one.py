"""`--items one`: one item for each thing between two empty scenes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.items.boxes import cut_sides, rounded, union
from edge_cil_runtime.items.counted import ALIKE, Counted, Sightings
from edge_cil_runtime.items.counter import Counter
from edge_cil_runtime.items.finder import LOST, Finder
from edge_cil_runtime.items.item import Classify, Reason, Step, View, area
from edge_cil_runtime.items.matching import colours_of
from edge_cil_runtime.items.planes import residual, shrink, smooth
from edge_cil_runtime.items.views import Candidate, Views, cut_out, is_sure, look, says_empty

MIN_AREA = 0.004  # of the zone; anything smaller is a crumb
LEFTOVER = 0.15  # of a reported thing's area; anything smaller that stays behind, such as a leaf, is background
GAP = 0.2  # seconds without an object that make an empty scene
REST = 0.25  # seconds without motion after which a thing rests
BRIEF = 0.15  # seconds; a shorter stay is noise
SPACING = 0.3  # seconds between two views of a moving thing
MAX_LOOKS = 4  # at a moving thing
HAND_PATIENCE = 1.0  # seconds of rest before a doubtful thing is reported while it reaches the zone's edge
FILLED_PATIENCE = 60.0  # seconds for which a thing may fill the zone before it is taken as the background
MOTION, MOVING = 0.06, 0.03  # a thing moves when its log brightness or colour changes so much in this part of its box


@dataclass
class _Visit:
    """The time from one empty scene to the next."""

    views: Views
    seen: float
    before: float  # the time of the frame before its first
    blind: bool = False  # the background is not known yet, so only the classifier can tell when the zone is empty
    sent: bool = False
    box: Box = (0, 0, 0, 0)
    still: np.ndarray | None = None  # the frame in which the thing last moved
    moved: float = 0.0
    checked: float = -np.inf  # when the classifier last saw it
    compared: float = -np.inf  # when it was last compared with the item that was sent
    labels: set[str | None] = field(default_factory=set)  # of the items that were sent


class OneItem(Counter):
    def __init__(self, ids: Iterator[int] | None = None) -> None:
        super().__init__(Finder(FILLED_PATIENCE, on_belt=False), ids)

    def _start(self, still_there: Sightings) -> None:
        self._still_there = bool(still_there.if_standing)
        self._visit: _Visit | None = None
        self._zone = rounded(np.array([0, 0, *self._size]))
        self._last: float | None = None  # the time of the last frame

    def _coast(self) -> Step | None:
        if self._last is None or self._time - self._last >= BRIEF / 3 or (self._visit and not self._visit.sent):
            return None
        return Step(self._shown)

    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        time, passes = self._time, 0
        if self._last is None and regions and empty is not None:
            [view], passes = look([self._candidate(picture, self._zone, False)], classify, empty)
            if view.answer.label not in (empty, None):
                self._visit = _Visit(Views(next(self._ids), time), time, -np.inf, blind=True)
                if self._still_there or any(one.label == view.answer.label for one in self.counted):
                    self._visit.views.add(view)
                    self._visit.sent = True
        if box := self._outline(objects) or self._unmoved(picture):
            before = time if self._last is None else self._last
            self._visit = self._visit or _Visit(Views(next(self._ids), time), time, before)
            step = self._watch(self._visit, picture, box, classify, empty)
        elif self._visit and time - self._visit.seen >= GAP:
            step = self._finish(classify, empty)
            self._finder.absorb()
        else:
            step = Step()
        self._last, self._shown = time, step.objects
        self.counted = self.counted if self._visit and self._visit.sent else ()
        return replace(step, passes=step.passes + passes)

    def _outline(self, objects: list[FoundObject]) -> Box | None:
        """Return the box around all that is more than a crumb."""
        visit, least = self._visit, MIN_AREA * area(self._zone)
        if visit and visit.blind:
            return self._zone
        if visit and visit.views.kept:
            # Until the thing has been seen whole, its box may be mostly an arm.
            fraction = LEFTOVER if visit.sent and visit.views.has_whole else LEFTOVER / 5
            least = max(least, fraction * area(visit.views.kept[0].box))
        least = max([least, *(LEFTOVER * area(one.box) for one in objects)])
        boxes = [one.box for one in objects if area(one.box) >= least]
        return rounded(union(np.array(boxes))) if boxes else None

    def _unmoved(self, picture: np.ndarray) -> Box | None:
        """A faint thing may be lost for a while, but it cannot have left if nothing has moved in its place."""
        visit = self._visit
        return visit.box if visit and visit.seen == self._last and self._is_still(visit, _planes(picture)) else None

    def _watch(self, visit: _Visit, picture: np.ndarray, box: Box, classify: Classify, empty: str | None) -> Step:
        views, time, passes = visit.views, self._time, 0
        visit.seen, visit.box, frame = time, box, _planes(picture)
        if not self._is_still(visit, frame):
            visit.still, visit.moved = frame, time
        rested = time - visit.moved
        whole = not cut_sides(np.array(box), self._size).any()
        if visit.sent and whole and rested >= REST and visit.compared < visit.moved:
            visit.compared, passes = time, self._notice_swap(visit, picture, box, classify, empty)
            views = visit.views
        if not visit.sent and views.wants(box, whole):
            views.waiting = self._candidate(picture, box, whole)
        if rested >= REST:
            due = visit.checked < visit.moved + REST and not (visit.sent and empty is None)
        else:
            passing = whole and not visit.sent and views.taken < MAX_LOOKS and time - views.started >= BRIEF
            due = (passing or visit.blind) and time - visit.checked >= SPACING and rested < REST / 3
        if due:
            visit.checked = time
            framings = [self._candidate(picture, self._zone if visit.sent else box, whole)]
            if rested >= REST and not visit.sent:
                framings = [replace(framings[0], resting=True), replace(framings[0], closer=True, wide=None)]
            looks, spent = look(framings, classify, empty, None if visit.sent else self.inspect)
            passes += spent
            if says_empty(looks[0].answer, empty) and (rested >= REST or visit.blind):
                return self._emptied(visit, looks[0], picture, passes)
            if not visit.sent:
                for view in looks:
                    views.add(view)
        no_hand = whole or area(box) > LOST * area(self._zone)
        settled = rested >= REST and (no_hand or views.is_sure or rested >= HAND_PATIENCE)
        items = []
        if not (visit.sent or views.is_empty(empty)) and (settled or (views.is_sure and len(views.kept) > 1)):
            items, visit.sent = [views.as_item(time)], True
            visit.labels.add(items[0].label)
            self.counted = [Counted.of(items[0].label, box, None, colours_of(picture, box))]
        return Step([views.as_object(box)], items, [], passes)

    def _notice_swap(self, visit: _Visit, picture: np.ndarray, box: Box, classify: Classify, empty: str | None) -> int:
        """Start a new item if a thing of other colours, and surely of another class, lies there now. Return the passes.

        A class counts only once between two empty scenes, so a thing that was covered for a while is not sent again.
        Nothing follows an unknown item, which may be this very thing from another side.
        """
        if any(colours_of(picture, box) @ one.colours >= ALIKE for one in self.counted):
            return 0
        [view], passes = look([self._candidate(picture, box, True)], classify, empty)
        if is_sure(view.answer) and view.answer.label not in (empty, *visit.labels) and None not in visit.labels:
            visit.views, visit.sent, visit.checked = Views(next(self._ids), visit.moved), False, -np.inf
        return passes

    def _candidate(self, picture: np.ndarray, box: Box, whole: bool) -> Candidate:
        wide = None if box == self._zone else picture.copy()
        return Candidate(cut_out(picture, box), wide, box, self._time, whole)

    def _emptied(self, visit: _Visit, view: View, picture: np.ndarray, passes: int) -> Step:
        """The classifier says that nothing is there, so whatever differs is the new background."""
        self._visit = None
        if visit.blind:
            self._finder.reset()
            self._finder.find(picture, self._time)
        else:
            self._finder.absorb()
        if visit.sent:
            return Step(passes=passes)
        if visit.views.answer and visit.views.answer.label not in (None, view.answer.label):
            return Step(items=[visit.views.as_item(self._time)], passes=passes)
        visit.views.kept.clear()
        visit.views.add(view)
        return Step(dropped=[visit.views.as_item(self._time, reason="empty")], passes=passes)

    def _finish(self, classify: Classify, empty: str | None) -> Step:
        visit, self._visit, passes = self._visit, None, 0
        if visit is None or visit.sent:
            return Step()
        views = visit.views
        if views.waiting and (not views.kept or views.waiting.whole):
            [view], passes = look([views.waiting], classify, empty, self.inspect)
            views.add(view)
        reason: Reason | None = None
        if views.is_empty(empty):
            reason = "empty"
        elif visit.seen - visit.before < BRIEF and not views.is_sure:
            reason = "brief"
        items = [views.as_item(visit.seen, reason=reason)]
        return Step(dropped=items, passes=passes) if reason else Step(items=items, passes=passes)

    def _is_still(self, visit: _Visit, frame: np.ndarray) -> bool:
        if visit.still is None:
            return False
        left, top, right, bottom = (int(side * frame.shape[2] / self._size[0]) for side in visit.box)
        change = residual(frame, visit.still)
        change -= smooth(change, 11)  # exposure and shadows are not motion
        changed = np.abs(change[:, max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1]).max(0) > MOTION
        return bool(changed.mean() < (MIN_AREA if visit.blind else MOVING))  # a blind visit's box is the whole zone


def _planes(picture: np.ndarray) -> np.ndarray:
    return smooth(shrink(picture)[:3], 3)
