"""Links the boxes of successive frames into tracks."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.boxes import centre, clipped, covered, cut_sides, displacement, extent, moved, union
from edge_cil_runtime.items.counted import ALIKE
from edge_cil_runtime.items.item import MAX_OBJECTS
from edge_cil_runtime.items.matching import Track, colours_of, match

PATIENCE = 1.5  # seconds for which a track that is missed inside the zone is kept; and always for two frames
STEADY = 0.15  # seconds over which a velocity is averaged
INSIDE = 0.6  # a box is part of another when this fraction of it lies within
GONE = 0.3  # a missed object has left when less than this fraction of it would be in the zone
MAX_INTERVAL = 0.09  # seconds for which known velocities may stand in for a look at the picture
MAX_STEP = 0.5  # and the fraction of its size by which an object may move in that time
LONG_GAP = 0.6  # seconds between two frames, beyond which moving things may be mistaken for each other
RISKS, RECENT = 3, 12  # frames are too rare when this many of the last ones with objects were too far apart
LARGE = 0.01  # of the zone; a smaller region that shows in one frame only may be noise


class Tracker:
    def __init__(self, size: np.ndarray, flow: np.ndarray | None = None) -> None:
        """`size` is the zone's width and height, and `flow` the velocity that things here last had."""
        self.tracks: list[Track] = []
        self._size, self._zone = size, np.array([0, 0, *size])
        self._time: float | None = None
        self.flow = np.zeros(2) if flow is None else flow
        self._risks: deque[bool] = deque(maxlen=RECENT)
        self._is_busy = False  # the last frame had things in it, or ended their tracks

    def can_coast(self, time: float) -> bool:
        """Tell whether so little has moved since the last update that this frame needs no look."""
        if self._time is None or time - self._time >= MAX_INTERVAL or not self.tracks:
            return False
        return all(
            one.velocity is not None
            and (np.abs(one.velocity) * (time - self._time) < MAX_STEP * extent(one.box).max()).all()
            for one in self.tracks
        )

    def can_follow(self, found: Sequence[FoundObject], gap: float) -> bool:
        """Tell whether the tracks can be paired with a frame's objects across a gap of this many seconds."""
        if gap <= LONG_GAP:
            return True
        seen = [one for one in self.tracks if not one.misses]
        for track in seen:
            if track.velocity is None and any(_is_same_place(track.box, np.array(one.box)) for one in found):
                continue  # the flow is out of date
            step = gap * (self.flow if track.velocity is None else track.velocity)
            distances = [np.linalg.norm(centre(one.box) - centre(track.box)) for one in seen if one is not track]
            # It must not get halfway to a neighbour, and the next one may be just out of view.
            if 2 * np.linalg.norm(step) > min(distances, default=np.inf) or (2 * np.abs(step) > self._size).any():
                return False
        return True

    def update(self, found: Sequence[FoundObject], picture: np.ndarray, time: float, regions: bool) -> list[Track]:
        """Return the tracks that have ended. `regions` says that a box may be several objects, or a piece of one."""
        lead, self._time = 0.0 if self._time is None else time - self._time, time
        boxes = np.array([one.box for one in found], float).reshape(-1, 4)
        colours = np.array([colours_of(picture, one.box) for one in found])
        owners = match(self.tracks, boxes, colours, time, self._size, self.flow) if self.tracks and found else {}
        moves = {track: boxes[column] for column, track in owners.items()}
        spare = [column for column in range(len(found)) if column not in owners]
        if regions:
            spare = self._join_pieces(moves, boxes, spare, time)
            self._share_regions(moves, time)
        for column, track in owners.items():
            track.source, track.colours = found[column], track.colours if track.shared else colours[column]
        for track in self.tracks:
            track.misses += 1
            if track in moves:
                self._move(track, moves[track], time)
        settled = [one for one in moves if one.hits > 2] or [one for one in moves if lead > STEADY]
        if velocities := [track.velocity for track in settled if track.velocity is not None]:
            self.flow = np.median(velocities, axis=0)
        glimpsed = any(map(self._was_glimpsed, self.tracks))
        crowded = len(self.tracks) > 2 * MAX_OBJECTS
        ended = [one for one in self.tracks if one.fused or (one.misses and (crowded or self._is_gone(one, time)))]
        self.tracks = [track for track in self.tracks if track not in ended]
        self.tracks += [Track(boxes[n], colours[n], found[n], time, time, boxes[n], lead) for n in spare]
        self._is_busy = bool(self.tracks or ended)
        if self._is_busy:
            self._risks.append(lead > STEADY and (glimpsed or self._is_too_fast(self.flow * lead)))
        return ended

    @property
    def is_outrun(self) -> bool:
        """Tell whether things have lately moved too far between frames to be counted for certain."""
        return self._is_busy and sum(self._risks) >= RISKS

    def _is_too_fast(self, step: np.ndarray) -> bool:
        """Tell whether this step between two frames may hide a thing, or let it be taken for another."""
        if not (seen := [one for one in self.tracks if one.source.certainty and not one.misses]):
            return False
        if (2 * np.abs(step) > self._size).any():
            return True
        centres, colours = np.array([centre(one.box) for one in seen]), np.array([one.colours for one in seen])
        # A look-alike is now nearer to a thing's last place than the thing itself is.
        nearer = np.linalg.norm(centres[:, None] - step - centres, axis=-1) < np.linalg.norm(step)
        return bool((nearer & (colours @ colours.T > ALIKE) & ~np.eye(len(seen), dtype=bool)).any())

    def _was_glimpsed(self, track: Track) -> bool:
        """Tell whether a thing was in plain view in the last frame, and in no other."""
        is_plain = extent(track.box).prod() > LARGE * self._size.prod() and not cut_sides(track.box, self._size).any()
        return track.hits == track.misses == 1 and bool(is_plain and track.source.certainty)

    def _join_pieces(
        self, moves: dict[Track, np.ndarray], boxes: np.ndarray, spare: list[int], time: float
    ) -> list[int]:
        """Give each track the spare regions in its expected box, unless they have stayed apart. Return the rest."""
        for track, box in moves.items():
            if not spare or track.velocity is None:
                track.split = 0
                continue
            expected = track.expected(time)
            pieces = [n for n in spare if covered(boxes[n], expected) > INSIDE]
            large = any(extent(boxes[n]).prod() > 0.25 * extent(expected).prod() for n in pieces)
            track.split = track.split + 1 if large else 0
            if pieces and 2 * track.split <= track.hits + 1:
                moves[track] = union(np.array([box, *boxes[pieces]]))
                spare = [n for n in spare if n not in pieces]
        return spare

    def _share_regions(self, moves: dict[Track, np.ndarray], time: float) -> None:
        """Tracks that have run into one region keep their sizes, and move on within it."""
        missed = {
            one: clipped(one.expected(time), self._size)
            for one in self.tracks
            if one not in moves and covered(one.expected(time), self._zone) > GONE
        }
        for owner, region in list(moves.items()):
            guests = [one for one, box in missed.items() if covered(box, region) > INSIDE]
            for guest in guests:
                guest.fused = 2 * guest.shared > guest.hits or _is_duplicate(guest, owner, time)
                del missed[guest]
            members = [owner, *(guest for guest in guests if not guest.fused)]
            if len(members) == 1:
                owner.shared = 0
                continue
            expected = np.array([one.expected(time) for one in members])
            # Each side of the region belongs to the member that is outermost there.
            outer, cut = union(expected), cut_sides(region, self._size)
            for one, box in zip(members, expected, strict=True):
                own = (box == outer) & ~cut
                pull = (region - box) * own
                shift = (pull[:2] + pull[2:]) / np.maximum(1, own[:2].astype(int) + own[2:])
                entering = cut_sides(one.box, self._size) & cut
                moves[one] = clipped(np.where(entering, region, moved(box, shift)), self._size)
                one.shared += 1

    def _move(self, track: Track, box: np.ndarray, time: float) -> None:
        seconds = max(time - track.seen, 1e-3)
        velocity = displacement(track.box, box, self._size) / seconds
        if track.velocity is not None:
            velocity += (track.velocity - velocity) * min(np.exp(-seconds / STEADY), 1 - 1 / track.hits)
        track.box, track.velocity, track.seen, track.misses = box, velocity, time, 0
        track.hits += 1

    def _is_gone(self, track: Track, time: float) -> bool:
        if covered(track.expected(time), self._zone) < GONE:
            return True
        # A short track is probably noise, and should not wait long enough to take another object's place.
        patience = min(PATIENCE, 4 * (track.seen - track.started))
        return track.misses > min(track.hits, 2) and time - track.seen > patience


def _is_same_place(box: np.ndarray, other: np.ndarray) -> bool:
    return min(covered(box, other), covered(other, box)) > INSIDE


def _is_duplicate(track: Track, other: Track, time: float) -> bool:
    """Two objects can be in one place only while one passes the other."""
    if track.velocity is None or other.velocity is None:
        return track.velocity is None
    box, others = track.expected(time), other.expected(time)
    together = np.linalg.norm(track.velocity - other.velocity) <= 0.3 * np.linalg.norm(other.velocity)
    return bool(together) and max(covered(box, others), covered(others, box)) > INSIDE
