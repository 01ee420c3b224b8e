"""`--items many`: follow every object, and report it when it leaves or when it crosses a line."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.boxes import centre, clipped, covered, cut_sides, extent, moved, rounded
from edge_cil_runtime.items.counted import Counted, Sightings
from edge_cil_runtime.items.counter import Counter
from edge_cil_runtime.items.finder import Finder
from edge_cil_runtime.items.first_frame import TRIAL
from edge_cil_runtime.items.item import Classify, Direction, Item, Reason, Step, area
from edge_cil_runtime.items.line import Crossings, Line
from edge_cil_runtime.items.matching import Track
from edge_cil_runtime.items.tracker import Tracker
from edge_cil_runtime.items.views import MAX_VIEWS, Candidate, Views, cut_out, look, with_surroundings

CONFIRMED = 0.15  # seconds for which a track must last to be more than noise
TRAVEL, LARGE = 0.1, 0.03  # an object that the edge always cuts must move this far, or cover this much, of the zone
SPACING = 0.4  # seconds between two views of one object
MAX_LOOKS = 2 * MAX_VIEWS  # at one object, including views that better ones replace
CUT_PATIENCE = 1.0  # seconds after which an object that rests on the zone's edge is classified as it is
MARGIN = 0.15  # an object has crossed when its centre is this fraction of its size beyond the line
LINE_SLACK = 0.5  # seconds of travel that are assumed before an object's first frame and after its last, at most
LATE = 3  # frames for which a thing that was in view at the start may move before it is found
SAME_PLACE = 0.4  # the fraction of a box that overlaps the place of a counted thing


@dataclass
class _Thing:
    """What is known of a track, beyond its motion."""

    views: Views  # its id is 0 until the track is confirmed
    crossings: Crossings | None = None
    crossed: list[Direction] = field(default_factory=list)  # not reported yet
    reported: bool = False
    shown: bool = True  # False if it is of the empty class
    solidity: float = 0.0  # its area in the frames in which it looked like an object, less that in the others

    @property
    def is_mark(self) -> bool:
        """Tell whether it is part of the belt's surface. A thing that the model knows never is, whatever its shape."""
        return self.solidity <= 0 and not (self.views.answer and self.views.answer.label)


class ManyItems(Counter):
    def __init__(self, line: Line | None = None, ids: Iterator[int] | None = None) -> None:
        super().__init__(Finder(), ids)
        self._line = line
        self._things: dict[Track, _Thing] = {}
        self._crossed: defaultdict[Direction, int] = defaultdict(int)

    def _start(self, still_there: Sightings) -> None:
        self._tracker: Tracker = Tracker(self._size, self._tracker.flow if self._doubted else None)
        # These have no track yet, because things at rest are found only when they move.
        self._awaited, self._awaited_if_running = still_there
        self._started, self._first_motion = self._time, np.inf

    def _coast(self) -> Step | None:
        return Step(self._objects()) if self._tracker.can_coast(self._time) else None

    def _can_follow(self, objects: list[FoundObject]) -> bool:
        return self._tracker.can_follow(objects, self._interval)

    def _is_outrun(self) -> bool:
        return self._tracker.is_outrun

    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        ended, wanted = self._tracker.update(objects, picture, self._time, regions), {}
        self._doubted |= not self._can_follow(objects)  # at the velocities that this frame has shown
        for track in (one for one in self._tracker.tracks if not one.misses):
            thing = self._things.setdefault(track, _Thing(Views(0, track.started)))
            cut = cut_sides(track.box, self._size)
            whole = not (track.shared or cut.any())
            if track.source.certainty or cut.sum() < 2:  # otherwise both ends may be out of view
                thing.solidity += area(track.source.box) * (1 if track.source.certainty else -1)
            if not thing.views.id and self._is_confirmed(track, whole):
                thing.views.id, thing.reported = next(self._ids), self._was_counted(track)
            self._follow_line(track, thing)
            if candidate := self._next_view(track, thing.views, picture, whole):
                wanted[track] = candidate
        for track in ended:
            self._follow_line(track, self._things[track], beyond=min(track.lead, LINE_SLACK))
        if self._time > self._first_motion + TRIAL:
            self._awaited = []
        if not (self._awaited or any(thing.reported for thing in self._things.values())):
            self.counted = ()
        return self._report(wanted, ended, classify, empty)

    def _finish(self, classify: Classify, empty: str | None) -> Step:
        for track, thing in self._things.items():
            self._follow_line(track, thing, beyond=0)
        in_view = {track: thing for track, thing in self._things.items() if thing.views.id and not self._line}
        step = self._report({}, list(self._things), classify, empty)
        self.counted = self._awaited + [
            Counted.of(None, rounded(track.expected(self._time)), track.velocity, track.colours)
            for track, thing in in_view.items()
            if thing.reported
        ]
        return step

    def _was_counted(self, track: Track) -> bool:
        """Tell whether a new track is of a thing that was counted before a break. Each of those gets one track."""
        if self._first_motion == np.inf:
            self._first_motion = track.started
            if track.started - self._started <= LATE * track.lead:
                self._awaited = self._awaited_if_running
        step = np.zeros(2) if track.velocity is None else track.velocity * track.lead
        origins = [moved(track.origin, -frames * step) for frames in range(LATE + 1)]
        overlaps = [max(covered(origin, np.array(one.box)) for origin in origins) for one in self._awaited]
        if was_counted := max(overlaps, default=0) > SAME_PLACE:
            del self._awaited[int(np.argmax(overlaps))]
        return was_counted

    def _is_confirmed(self, track: Track, whole: bool) -> bool:
        travel = np.abs((centre(track.box) - centre(track.origin)) / self._size).max()
        if track.seen - track.started < CONFIRMED:
            return track.hits > 2 and travel > 3 * TRAVEL
        return whole or travel > TRAVEL or (extent(track.box) / self._size).prod() > LARGE

    def _follow_line(self, track: Track, thing: _Thing, beyond: float | None = None) -> None:
        """For a track that has ended, `beyond` is the seconds for which it may have moved on unseen."""
        if self._line is None or track.velocity is None or not thing.views.id:
            return
        if thing.crossings is None:
            # At a low frame rate, an object may be past the line in its first frame, or gone before it gets there.
            unseen = min(track.lead, LINE_SLACK) * self._is_at_edge(track.origin, -track.velocity * track.lead)
            thing.crossings = Crossings(self._line, centre(track.origin) - track.velocity * unseen)
        point, margin = centre(track.box), MARGIN * extent(track.box) @ np.abs(self._line.normal)
        if beyond is not None:
            step = track.velocity * beyond
            point, margin = point + step * self._is_at_edge(track.box, step), 0
        if direction := thing.crossings.move(point, margin):
            # A track that swaps to the thing behind it seems to go against the traffic.
            self._crossed[direction] += 1
            most_against = max((count for one, count in self._crossed.items() if one != direction), default=0)
            if not self._doubted or self._crossed[direction] > most_against:
                thing.crossed.append(direction)

    def _is_at_edge(self, box: np.ndarray, step: np.ndarray) -> bool:
        return bool(cut_sides(box + np.tile(step, 2), self._size).any())

    def _next_view(self, track: Track, views: Views, picture: np.ndarray, whole: bool) -> Candidate | None:
        """Return this frame's picture of an object if it should be classified now."""
        box, time = rounded(track.box), self._time
        if not views.has_whole and views.wants(box, whole):
            views.waiting = self._candidate(track, picture, whole)
        if not views.id or views.taken >= MAX_LOOKS or time - views.looked < SPACING:
            return None
        if whole:
            due = views.is_improved_by(box) or not views.is_settled
        else:
            due = not views.kept and time - track.started > CUT_PATIENCE and not _is_moving(track)
        return self._candidate(track, picture, whole) if due else None

    def _candidate(self, track: Track, picture: np.ndarray, whole: bool) -> Candidate:
        box, views, wide, corner = rounded(track.box), self._things[track].views, None, (0, 0)
        answer = track.source.answer if track.source.box == box else None
        # If the first view was unknown in both framings, only the close one is tried again.
        if whole and answer is None and not (views.has_whole and views.kept[0].answer.label is None):
            others = [rounded(one.expected(self._time)) for one in self._tracker.tracks if one is not track]
            wide, corner = with_surroundings(picture, box, others)
        return Candidate(
            cut_out(picture, box), wide, box, self._time, whole, answer, closer=views.taken % 2 == 1, corner=corner
        )

    def _report(
        self, wanted: dict[Track, Candidate], ended: list[Track], classify: Classify, empty: str | None
    ) -> Step:
        # A crossing waits for a whole view of the object, while one may still come.
        due = [
            track
            for track, thing in self._things.items()
            if not track.fused
            and (track in ended or (thing.crossed and (thing.views.has_whole or not _is_moving(track))))
        ]
        for track in due:
            views = self._things[track].views
            # At a low frame rate, even a track of one frame may have been a real object.
            if views.waiting and (views.id or track.hits > 2 or track.lead >= CONFIRMED):
                wanted.setdefault(track, views.waiting)
        looks, passes = look(list(wanted.values()), classify, empty, self.inspect)
        for track, view in zip(wanted, looks, strict=True):
            thing = self._things[track]
            thing.views.add(view)
            thing.shown = not thing.views.is_empty(empty)
        items = [item for track in due for item in self._items(track, empty)]
        for track in ended:
            del self._things[track]
        counted, dropped = [one for one in items if not one.reason], [one for one in items if one.reason]
        return Step(self._objects(), counted, dropped, passes)

    def _items(self, track: Track, empty: str | None) -> list[Item]:
        """Return the items for a track that has crossed the line or has ended."""
        thing = self._things[track]
        views, directions, thing.crossed = thing.views, thing.crossed, []
        if views.answer is None or (thing.reported and not directions):
            return []
        thing.reported = True
        reason: Reason | None = None
        if views.is_empty(empty):
            reason = "empty"
        elif thing.is_mark:
            reason = "mark"
        elif not views.id:
            reason = "brief"
        elif self._line and not directions:
            reason = "no crossing"
        views.id = views.id or next(self._ids)
        return [views.as_item(track.seen, one, reason) for one in directions] or [
            views.as_item(track.seen, None, reason)
        ]

    def _objects(self) -> list[FoundObject]:
        return [
            thing.views.as_object(rounded(clipped(track.expected(self._time), self._size)))
            for track, thing in self._things.items()
            if thing.views.id and thing.shown and not (track.misses or thing.is_mark)
        ]


def _is_moving(track: Track) -> bool:
    return track.velocity is not None and bool((np.abs(track.velocity) > 0.1 * extent(track.box)).any())
