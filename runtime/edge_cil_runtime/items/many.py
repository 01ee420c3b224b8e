"""`--items many`: follow every object, and report it when it leaves or when it crosses a line."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.items.counter import BaseCounter
from edge_cil_runtime.items.finder import Finder
from edge_cil_runtime.items.item import Classify, Direction, Item, Reason, Step
from edge_cil_runtime.items.line import Crossings, Line
from edge_cil_runtime.items.tracker import Track, Tracker, centre, extent
from edge_cil_runtime.items.views import MAX_VIEWS, Candidate, Views, look

CONFIRMED = 0.15  # seconds for which a track must last to be more than noise; and always two frames
SPACING = 0.4  # seconds between two views of one object
MAX_LOOKS = 2 * MAX_VIEWS  # for one object, including views that better ones replace
CUT_PATIENCE = 1.0  # seconds after which an object that is still cut is classified as it is
MARGIN = 0.15  # an object has crossed when its centre is this fraction of its size beyond the line
LINE_SLACK = 0.5  # seconds of travel that are assumed before an object's first frame and after its last, at most


@dataclass
class _Thing:
    views: Views
    crossings: Crossings | None = None
    crossed: list[Direction] = field(default_factory=list)  # not reported yet
    reported: bool = False
    looked: float = -np.inf


class ManyItems(BaseCounter):
    def __init__(self, line: Line | None = None, ids: Iterator[int] | None = None) -> None:
        super().__init__(Finder(), ids)
        self._line = line
        self._things: dict[Track, _Thing] = {}

    def _start(self, picture: np.ndarray) -> None:
        self._tracker = Tracker((picture.shape[1], picture.shape[0]))

    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        ended = self._tracker.update(objects, picture, self._time, regions)
        in_view = [track for track in self._tracker.tracks if not track.misses]
        wanted = {}
        for track in in_view:
            if track not in self._things:
                self._things[track] = _Thing(Views(0, track.started))
            thing = self._things[track]
            if not thing.views.id and _is_confirmed(track):
                thing.views.id = next(self._ids)
            self._follow_line(track, thing)
            if candidate := self._next_view(track, thing, picture):
                wanted[track] = candidate
        for track in ended:
            self._follow_line(track, self._things[track], leaving=True)
        step = self._report(wanted, ended, classify, empty)
        shown = ((self._things[track].views, _box(track)) for track in in_view)
        step.objects.extend(views.as_object(box) for views, box in shown if views.id and not views.is_empty(empty))
        return step

    def _finish(self, classify: Classify, empty: str | None) -> Step:
        for track, thing in self._things.items():
            if thing.crossings and (direction := thing.crossings.move(centre(track.box), 0)):
                thing.crossed.append(direction)
        return self._report({}, list(self._things), classify, empty)

    def _follow_line(self, track: Track, thing: _Thing, leaving: bool = False) -> None:
        if self._line is None or track.velocity is None or not thing.views.id or track.fused:
            return
        if thing.crossings is None:
            # At a low frame rate, an object may be past the line in its first frame, or gone before it gets there.
            before = centre(track.origin) - track.velocity * min(track.lead, LINE_SLACK)
            thing.crossings = Crossings(self._line, before)
        point, margin = centre(track.box), MARGIN * extent(track.box) @ np.abs(self._line.normal)
        if leaving:
            point, margin = point + track.velocity * min(track.lead, LINE_SLACK), 0
        if direction := thing.crossings.move(point, margin):
            thing.crossed.append(direction)

    def _next_view(self, track: Track, thing: _Thing, picture: np.ndarray) -> Candidate | None:
        """Return this frame's picture of an object if it should be classified now."""
        views, box, time = thing.views, _box(track), self._time
        whole = not (track.shared or self._tracker.is_cut(track.box).any())
        answer = track.source.answer if track.source.box == box else None
        if not views.has_whole:
            views.offer(picture, box, time, whole, answer)
        if not views.id or views.taken >= MAX_LOOKS or time - thing.looked < SPACING:
            return None
        if whole:
            due = views.is_improved_by(box, whole) or (not views.is_sure and views.taken < MAX_VIEWS)
        else:
            due = not views.kept and time - track.started > CUT_PATIENCE and not _is_moving(track)
        return Candidate.cut(picture, box, time, whole, answer) if due else None

    def _report(
        self, wanted: dict[Track, Candidate], ended: list[Track], classify: Classify, empty: str | None
    ) -> Step:
        due = [track for track, thing in self._things.items() if track in ended or self._is_ready(track, thing)]
        for track in due:
            views = self._things[track].views
            if views.waiting and not track.fused and (views.id or _is_worth_a_look(track)):
                wanted.setdefault(track, views.waiting)
        looks, passes = look(list(wanted.values()), classify)
        for track, view in zip(wanted, looks, strict=True):
            self._things[track].views.add(view)
            self._things[track].looked = self._time
        items = [item for track in due for item in self._items(track, track in ended, empty)]
        for track in ended:
            del self._things[track]
        return Step([], [one for one in items if not one.reason], [one for one in items if one.reason], passes)

    def _is_ready(self, track: Track, thing: _Thing) -> bool:
        """A crossing waits for a whole view of the object, while one may still come."""
        return bool(thing.crossed) and (thing.views.has_whole or not _is_moving(track))

    def _items(self, track: Track, ended: bool, empty: str | None) -> list[Item]:
        thing = self._things[track]
        views, directions, thing.crossed = thing.views, thing.crossed, []
        if views.answer is None or track.fused:
            return []
        reason: Reason | None = "empty" if views.is_empty(empty) else None
        if not views.id:
            views.id, reason = next(self._ids), reason or "brief"
        elif not (directions or views.has_whole or self._tracker.has_entered(track)):
            reason = reason or "brief"
        if directions:
            thing.reported = True
            return [views.as_item(track.seen, direction, reason) for direction in directions]
        if thing.reported or not ended:
            return []
        return [views.as_item(track.seen, None, reason or ("no crossing" if self._line else None))]


def _box(track: Track) -> Box:
    left, top, right, bottom = track.box.round().astype(int).tolist()
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _is_confirmed(track: Track) -> bool:
    return track.seen - track.started >= CONFIRMED and track.hits > 1


def _is_worth_a_look(track: Track) -> bool:
    """At a low frame rate, even a track of one frame may have been a real object."""
    return track.hits > 2 or track.lead >= CONFIRMED


def _is_moving(track: Track) -> bool:
    return track.velocity is not None and bool((np.abs(track.velocity) > 0.1 * extent(track.box)).any())
