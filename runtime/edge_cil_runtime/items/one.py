"""`--items one`: one item for each thing between two empty scenes."""

from collections.abc import Iterator

import numpy as np

from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.items.planes import residual, shrink, smooth
from edge_cil_runtime.items.counter import BaseCounter
from edge_cil_runtime.items.finder import Finder
from edge_cil_runtime.items.item import Classify, Item, Reason, Step, area
from edge_cil_runtime.items.boxes import EDGE, union
from edge_cil_runtime.items.views import Candidate, Views, look

MIN_AREA = 0.004  # of the zone; anything smaller is a crumb
GAP = 0.2  # seconds without an object that make an empty scene
REST = 0.25  # seconds without motion after which a thing rests
HAND_PATIENCE = 1.5  # seconds of rest before a doubtful thing is reported while it reaches the zone's edge
BRIEF = 0.15  # seconds; a shorter stay is noise
SPACING = 0.3  # seconds between two views of a moving thing
MAX_LOOKS = 6  # at a moving thing
MOTION, MOVING = 0.08, 0.03  # a thing moves when its log brightness changes by the first, in this fraction of its box
FILLED_PATIENCE = 60.0  # seconds for which a thing may fill the zone before it is taken as the background


class OneItem(BaseCounter):
    def __init__(self, ids: Iterator[int] | None = None) -> None:
        super().__init__(Finder(FILLED_PATIENCE), ids)

    def _start(self) -> None:
        self._views: Views | None = None  # of the thing that is there
        self._sent = False
        self._seen = self._looked = -np.inf
        self._still: np.ndarray | None = None  # the frame in which the scene last moved
        self._moved = 0.0
        self._checked = False  # whether the scene has been classified since then
        self._first = True
        self._blind = False  # the first frame was not empty, so only the classifier can tell when the zone is

    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        time, zone, passes = self._time, (0, 0, picture.shape[1], picture.shape[0]), 0
        if self._first and regions and empty is not None:
            [view], passes = look([Candidate.cut(picture, zone, time, True)], classify)
            self._blind = view.answer.label not in (empty, None)
        self._first = False
        box = zone if self._blind else _outline(objects, zone)
        if box is None:
            return self._finish(classify, empty) if time - self._seen >= GAP else Step(passes=passes)
        if self._views is None:
            self._views, self._sent, self._still = Views(next(self._ids), time), False, None
        views, rested, self._seen = self._views, self._rested(picture, box), time
        whole = _is_inside(box, zone)
        if not self._sent:
            views.offer(picture, box, time, whole)
        resting = rested >= REST
        fresh = resting and not self._checked
        passing = not (resting or self._sent) and whole and views.taken < MAX_LOOKS and time - self._looked >= SPACING
        if (fresh and (empty is not None or not self._sent)) or (passing and time - views.started >= BRIEF):
            self._checked, self._looked = resting, time
            # A class may have been taught from the whole zone or from close photos, so try both framings.
            framings = [Candidate.cut(picture, one, time, whole) for one in dict.fromkeys([zone, box])]
            looks, spent = look(framings, classify)
            passes += spent
            best = max(looks, key=lambda view: view.answer.familiarity)
            if resting and empty is not None and best.answer.label == empty:
                return self._emptied(picture, best, passes)
            if not self._sent:
                views.add(type(best)(best.crop, box, time, whole, best.answer))
        items = []
        settled = resting and (whole or views.is_sure or rested >= HAND_PATIENCE)
        certain = views.is_sure and len(views.kept) > 1
        if not self._sent and views.answer and not views.is_empty(empty) and (settled or certain):
            items, self._sent = [views.as_item(time)], True
        return Step([views.as_object(box)], items, [], passes)

    def _emptied(self, picture: np.ndarray, view: object, passes: int) -> Step:
        views, self._views, self._blind = self._views, None, False
        self._finder.reset()
        self._finder.find(picture, self._time)
        assert views is not None
        if self._sent:
            return Step(passes=passes)
        views.add(view)  # type: ignore[arg-type]
        return Step([], [], [views.as_item(self._time, reason="empty")], passes)

    def _finish(self, classify: Classify, empty: str | None) -> Step:
        views, self._views = self._views, None
        if views is None or self._sent:
            return Step()
        looks, passes = look([views.waiting] if views.waiting else [], classify)
        for view in looks:
            views.add(view)
        brief = self._time - views.started < BRIEF + GAP and not views.is_sure
        reason: Reason | None = "empty" if views.is_empty(empty) else "brief" if brief else None
        item: Item = views.as_item(self._seen, reason=reason)
        return Step([], [], [item], passes) if reason else Step([], [item], [], passes)

    def _rested(self, picture: np.ndarray, box: Box) -> float:
        """Return the seconds since anything in the box moved."""
        frame = smooth(shrink(picture), 3)
        if self._still is not None:
            scale = frame.shape[2] / picture.shape[1]
            left, top, right, bottom = (int(side * scale) for side in box)
            change = residual(frame, self._still)[0, top : bottom + 1, left : right + 1]
            if (np.abs(change - np.median(change)) > MOTION).mean() < MOVING:
                return self._time - self._moved
        self._still, self._moved, self._checked = frame, self._time, False
        return 0.0


def _outline(objects: list[FoundObject], zone: Box) -> Box | None:
    """Return the box around all that is not a crumb."""
    largest = max((area(one.box) for one in objects), default=0)
    boxes = [one.box for one in objects if area(one.box) >= max(MIN_AREA * area(zone), 0.1 * largest)]
    return tuple(union(np.array(boxes)).tolist()) if boxes else None


def _is_inside(box: Box, zone: Box) -> bool:
    gaps = np.abs(np.subtract(box, zone)) / np.tile(zone[2:], 2)
    return bool((gaps > EDGE).all())
