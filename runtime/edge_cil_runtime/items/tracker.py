"""Links the boxes of successive frames into tracks.

Boxes are float arrays whose last axis is left, top, right and bottom, in pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.sources.opencv import opencv

PATIENCE = 0.7  # seconds for which a track that is missed inside the zone is kept; and always for two frames
MAX_SPEED = 2.0  # zones a second, for a track whose own speed is not known yet
STEADY = 0.15  # seconds over which a velocity is averaged
GATE = 1.0  # the highest cost of a match; 1 is about an error of the object's own size
SWERVE = 0.25  # the added cost of a match that needs a sudden stop or start
INSIDE = 0.6  # a box is part of another when this fraction of it lies within
EDGE = 0.01  # a box this near to the zone's edge, as a fraction of the zone, is cut by it


@dataclass(eq=False)
class Track:
    box: np.ndarray
    colours: np.ndarray
    source: FoundObject  # as it was last found
    started: float
    seen: float
    origin: np.ndarray  # its first box
    lead: float  # the seconds from the frame before its first; 0 if there was none
    velocity: np.ndarray | None = None  # pixels a second
    hits: int = 1
    misses: int = 0
    travelled: float = 0.0  # the furthest from its origin, as a fraction of the zone
    largest: float = 0.0  # area
    shared: int = 0  # frames in a row in which it was one region with another track
    split: int = 0  # frames in a row in which it was several large regions
    fused: bool = False  # it turned out to be a piece of another track

    def expected(self, time: float) -> np.ndarray:
        return self.box if self.velocity is None else self.box + np.tile(self.velocity, 2) * (time - self.seen)


class Tracker:
    def __init__(self, size: tuple[int, int]) -> None:
        self.tracks: list[Track] = []
        self._size = np.array(size, float)
        self._time: float | None = None
        self._flow: np.ndarray | None = None  # the velocity that things here last had

    def update(self, found: Sequence[FoundObject], picture: np.ndarray, time: float, regions: bool) -> list[Track]:
        """Return the tracks that have ended. `regions` says that a box may be several objects, or a piece of one."""
        lead, self._time = 0.0 if self._time is None else time - self._time, time
        boxes = np.array([one.box for one in found], float).reshape(-1, 4)
        colours = np.array([_colours(picture, one.box) for one in found])
        owners: dict[int, Track] = {}
        if self.tracks and found:
            owners = self._match(boxes, colours, time)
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
        velocities = [track.velocity for track in moves if track.velocity is not None and track.hits > 2]
        if velocities:
            self._flow = np.median(velocities, axis=0)
        ended = [track for track in self.tracks if track.fused or self._is_gone(track, time)]
        self.tracks = [track for track in self.tracks if track not in ended]
        self.tracks += [Track(boxes[n], colours[n], found[n], time, time, boxes[n], lead) for n in spare]
        return ended

    def is_cut(self, boxes: np.ndarray) -> np.ndarray:
        """Tell for each side of each box whether the zone's edge cuts it."""
        return np.concatenate([boxes[..., :2] <= EDGE * self._size, boxes[..., 2:] >= (1 - EDGE) * self._size], -1)

    def has_entered(self, track: Track) -> bool:
        """Tell an object from a flicker at the zone's edge: it travels, or it grows large."""
        return track.travelled > 0.1 or track.largest > 0.03 * self._size.prod()

    def _match(self, boxes: np.ndarray, colours: np.ndarray, time: float) -> dict[int, Track]:
        """Pair tracks with boxes, the cheapest pairs first. Arrays are [tracks, boxes, ...]."""
        tracks = self.tracks
        before = np.array([track.box for track in tracks])[:, None]
        seconds = np.array([max(time - track.seen, 1e-3) for track in tracks])[:, None, None]
        shifts = self._shift(before, boxes[None])
        sizes = np.maximum(extent(before), extent(boxes[None]))
        # Where the zone's edge cuts a box, it is smaller than the object, so only its being larger counts.
        growth = np.log(extent(boxes[None]) / extent(before))
        cut_before, cut_now = (cut[..., :2] | cut[..., 2:] for cut in map(self.is_cut, (before, boxes[None])))
        growth = np.where(np.where(growth > 0, cut_before, cut_now), 0, np.abs(growth)).mean(-1)
        whole = np.where(cut_before.any(-1) | cut_now.any(-1), 0.4, 1)
        unlike = 1 - np.array([track.colours for track in tracks]) @ colours.T
        looks = 0.4 * np.minimum(growth, 1) + 0.6 * whole * unlike

        def error(velocity: np.ndarray) -> np.ndarray:
            step = velocity * seconds
            slack = sizes + 0.3 * np.linalg.norm(step, axis=-1, keepdims=True)
            return np.linalg.norm((shifts - step) / slack, axis=-1)

        known = np.array([track.velocity is not None for track in tracks])[:, None]
        usual = np.zeros(2) if self._flow is None else self._flow
        own = np.array([usual if track.velocity is None else track.velocity for track in tracks])[:, None]
        cost = np.minimum(error(own), error(np.zeros(2)) + SWERVE)
        # At a low frame rate, things move further than they are apart. The velocity that explains most of them wins.
        speeds = np.linalg.norm(shifts / seconds / self._size, axis=-1)
        backwards = (shifts * own).sum(-1) < -0.3 * np.linalg.norm(shifts, axis=-1) * np.linalg.norm(own, axis=-1)
        moving = np.linalg.norm(own * seconds / sizes, axis=-1) > 0.2
        possible = (speeds < MAX_SPEED) & ~(backwards & moving) & np.array([[not track.misses] for track in tracks])
        if possible.any() and (cost + looks).min(1).max() > SWERVE:
            candidates = (shifts / seconds)[possible][np.argsort((looks + 0.1 * speeds)[possible])[:24]]
            errors = [error(velocity) + SWERVE for velocity in candidates]
            support = [np.maximum(0, GATE - 2 * (one - SWERVE) - looks).max(1).sum() for one in errors]
            best = int(np.argmax(support - 0.2 * np.linalg.norm(candidates / self._size, axis=-1)))
            if support[best] > 1.2 * GATE and support[best] > np.maximum(0, GATE - 2 * error(own) - looks).max(1).sum():
                cost = np.minimum(cost + SWERVE * possible.any(1, keepdims=True), np.where(possible, errors[best] - SWERVE, np.inf))
        resting = np.linalg.norm(own * seconds / sizes, axis=-1) < 0.1
        cost = np.where(possible & (~known | resting), np.minimum(cost, 0.65 + 0.1 * speeds), cost) + looks
        cost += np.array([0.1 * (track.misses > 0) + 0.1 / track.hits for track in tracks])[:, None]
        owners: dict[int, Track] = {}
        for row, column in sorted(np.argwhere(cost < GATE + 0.1).tolist(), key=lambda pair: cost[pair[0], pair[1]]):
            if column not in owners and tracks[row] not in owners.values():
                owners[column] = tracks[row]
        return owners

    def _shift(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return how far an object has moved, going by the sides that the zone's edge does not cut."""
        weights = np.where(self.is_cut(before) | self.is_cut(after), 1e-3, 1)
        moved = (after - before) * weights
        return (moved[..., :2] + moved[..., 2:]) / (weights[..., :2] + weights[..., 2:])

    def _join_pieces(
        self, moves: dict[Track, np.ndarray], boxes: np.ndarray, spare: list[int], time: float
    ) -> list[int]:
        """Give each track the spare regions in its expected box, unless they have stayed apart. Return the rest."""
        for track, box in moves.items() if spare else ():
            expected = track.expected(time)
            pieces = [n for n in spare if track.velocity is not None and covered(boxes[n], expected) > INSIDE]
            large = any(extent(boxes[n]).prod() > 0.25 * extent(expected).prod() for n in pieces)
            track.split = track.split + 1 if large else 0
            if pieces and 2 * track.split <= track.hits + 1:
                moves[track] = union(np.array([box, *boxes[pieces]]))
                spare = [n for n in spare if n not in pieces]
        return spare

    def _share_regions(self, moves: dict[Track, np.ndarray], time: float) -> None:
        """Tracks that have run into one region keep their sizes and move on within it."""
        missed = [track for track in self.tracks if track not in moves]
        for owner, region in list(moves.items()):
            guests = [one for one in missed if covered(self._clip(one.expected(time)), region) > INSIDE]
            missed = [one for one in missed if one not in guests]
            for guest in guests:
                guest.fused = 2 * guest.shared > guest.hits or _is_duplicate(guest, owner, time)
            members = [owner, *(guest for guest in guests if not guest.fused)]
            if len(members) == 1:
                owner.shared = 0
                continue
            expected = np.array([one.expected(time) for one in members])
            # The outermost member on each side is the one that the region's side belongs to.
            outer, cut = union(expected), self.is_cut(region)
            for one, box in zip(members, expected, strict=True):
                own = (box == outer) & ~cut
                pull = (region - box) * own
                shift = (pull[:2] + pull[2:]) / np.maximum(1, own[:2].astype(int) + own[2:])
                entering = self.is_cut(one.box) & cut
                moves[one] = self._clip(np.where(entering, region, box + np.tile(shift, 2)))
                one.shared += 1

    def _move(self, track: Track, box: np.ndarray, time: float) -> None:
        seconds = max(time - track.seen, 1e-3)
        velocity = self._shift(track.box, box) / seconds
        if track.velocity is not None:
            velocity += (track.velocity - velocity) * min(np.exp(-seconds / STEADY), 1 - 1 / track.hits)
        track.box, track.velocity, track.seen, track.misses = box, velocity, time, 0
        track.hits += 1
        track.travelled = max(track.travelled, float(np.abs((centre(box) - centre(track.origin)) / self._size).max()))
        track.largest = max(track.largest, float(extent(box).prod()))

    def _is_gone(self, track: Track, time: float) -> bool:
        if not track.misses:
            return False
        left = covered(track.expected(time), np.array([0, 0, *self._size])) < 0.3
        return left or (
            track.misses > min(track.hits, 2) and time - track.seen > min(PATIENCE, track.seen - track.started)
        )

    def _clip(self, box: np.ndarray) -> np.ndarray:
        low = np.clip(box[:2], 0, self._size - 1)
        return np.concatenate([low, np.clip(box[2:], low + 1, self._size)])


def _is_duplicate(track: Track, other: Track, time: float) -> bool:
    """Two objects can be in one place only while one passes the other."""
    if track.velocity is None or other.velocity is None:
        return track.velocity is None
    box, others = track.expected(time), other.expected(time)
    together = np.linalg.norm(track.velocity - other.velocity) <= 0.3 * np.linalg.norm(other.velocity)
    return bool(together) and max(covered(box, others), covered(others, box)) > INSIDE


def extent(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 1)


def centre(box: np.ndarray) -> np.ndarray:
    return (box[:2] + box[2:]) / 2


def union(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def covered(box: np.ndarray, by: np.ndarray) -> float:
    """Return the fraction of a box that lies within another."""
    overlap = np.minimum(box[2:], by[2:]) - np.maximum(box[:2], by[:2])
    return float(np.maximum(overlap, 0).prod() / extent(box).prod())


def _colours(picture: np.ndarray, box: Sequence[int]) -> np.ndarray:
    """Return the root of a histogram of colours at a common brightness. A dot product of two is their similarity."""
    cv2, (left, top, right, bottom) = opencv(), box
    patch = cv2.resize(picture[top:bottom, left:right], (16, 16))
    patch = cv2.convertScaleAbs(patch, alpha=110 / (patch.mean() + 1))
    counts = cv2.calcHist([patch], [0, 1, 2], None, [5] * 3, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())
