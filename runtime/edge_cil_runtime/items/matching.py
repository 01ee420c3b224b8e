"""A track, and the pairing of tracks with a new frame's boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.boxes import centre, cut_sides, displacement, extent, moved
from edge_cil_runtime.sources.opencv import opencv

GATE = 1.1  # the highest cost of a match; an error of the object's own size costs 1
SWERVE = 0.4  # the cost of a sudden stop, or of going against the other objects
JUMP = 0.55  # the cost of any plausible step, for an object that is new or was at rest
MAX_SPEED = 2.0  # zones a second, for such a step
ARRIVAL = 0.4  # the support for a velocity from a new box that it brings in from outside; a match gives up to 1
VOTES = 16  # velocities that are tried as the common one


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
    misses: int = 0  # frames in a row in which it was not found
    shared: int = 0  # frames in a row in which it was one region with another track
    split: int = 0  # frames in a row in which it was several large regions
    fused: bool = False  # it turned out to be a piece of another track

    def expected(self, time: float) -> np.ndarray:
        return self.box if self.velocity is None else moved(self.box, self.velocity * (time - self.seen))


def match(
    tracks: Sequence[Track], boxes: np.ndarray, colours: np.ndarray, time: float, size: np.ndarray, flow: np.ndarray
) -> dict[int, Track]:
    """Give boxes their tracks, the cheapest pairs first. `flow` is the velocity to assume for a new track."""
    costs = _costs(tracks, boxes, colours, time, size, flow)
    owners: dict[int, Track] = {}
    for row, column in sorted(np.argwhere(costs < GATE).tolist(), key=lambda pair: costs[pair[0], pair[1]]):
        if column not in owners and tracks[row] not in owners.values():
            owners[column] = tracks[row]
    return owners


def colours_of(picture: np.ndarray, box: Sequence[int]) -> np.ndarray:
    """Return the root of a histogram of colours at a common brightness. A dot product of two is their similarity."""
    cv2, (left, top, right, bottom) = opencv(), box
    patch = cv2.resize(picture[top:bottom, left:right], (16, 16))
    patch = cv2.convertScaleAbs(patch, alpha=330 / (sum(cv2.mean(patch)) + 1))
    return np.sqrt(cv2.calcHist([patch], [0, 1, 2], None, [5] * 3, [0, 256] * 3).ravel()) / 16


def _costs(
    tracks: Sequence[Track], boxes: np.ndarray, colours: np.ndarray, time: float, size: np.ndarray, flow: np.ndarray
) -> np.ndarray:
    """Arrays are [tracks, boxes], or that with x and y."""
    before, after = np.array([track.box for track in tracks])[:, None], boxes[None]
    seconds = np.array([max(time - track.seen, 1e-3) for track in tracks])[:, None, None]
    own = np.array([flow if track.velocity is None else track.velocity for track in tracks])[:, None]
    new, missed = np.array([(track.velocity is None, track.misses > 0) for track in tracks]).T[..., None]
    shifts, sizes = displacement(before, after, size), np.maximum(extent(before), extent(after))

    # Where the zone's edge cuts a box, it is smaller than the object, and shows only some of its colours.
    cut_before, cut_after = (cut[..., :2] | cut[..., 2:] for cut in (cut_sides(before, size), cut_sides(after, size)))
    growth = np.log(extent(after) / extent(before))
    growth = np.where(np.where(growth > 0, cut_before, cut_after), 0, np.abs(growth)).mean(-1)
    unlike = 1 - np.array([track.colours for track in tracks]) @ colours.T
    looks = 0.4 * np.minimum(growth, 1) + np.where((cut_before | cut_after).any(-1), 0.25, 0.6) * unlike

    def error(velocity: np.ndarray) -> np.ndarray:
        step = velocity * seconds
        return _norm((shifts - step) / (sizes + 0.3 * _norm(step)[..., None]))

    def support(errors: np.ndarray, velocity: np.ndarray) -> float:
        fits, arrived = np.maximum(0, 1 - 2 * errors - looks), _is_outside(boxes, -velocity * seconds.min(), size)
        return float(fits.max(1).sum() + ARRIVAL * (arrived & (fits.max(0) == 0)).sum())

    steady = error(own)
    costs = np.minimum(steady, error(np.zeros(2)) + SWERVE)
    speeds, resting = _norm(shifts / seconds / size), _norm(own * seconds / sizes) < 0.2
    backwards = ~resting & ((shifts * own).sum(-1) < -0.3 * _norm(shifts) * _norm(own))
    plausible = (speeds < MAX_SPEED) & ~missed & (new | ~backwards)

    # At a low frame rate, things may move further than they are apart. The velocity that explains most of them wins.
    # While nothing contradicts the known velocities they stand, because evenly spaced look-alikes also fit others.
    leaving = _is_outside(before, own * seconds, size)[:, 0] & (steady.min(1) < 0.25).any()
    if plausible.any() and ((steady.min(1) > 0.25) & ~leaving).any():
        doubt = 0.2 * speeds + SWERVE * backwards
        pairs = np.argsort((looks + doubt)[plausible])[:VOTES]
        velocities = (shifts / seconds)[plausible][pairs]
        errors = list(map(error, velocities))
        votes = list(map(support, errors, velocities)) - doubt[plausible][pairs]
        if votes.max() > max(1.1, support(steady, flow)):
            costs = np.minimum(costs + SWERVE * ~missed, np.where(plausible, errors[votes.argmax()], np.inf))

    # An object that comes in over an edge moves mostly away from it. One that rests on an edge may have left.
    sideways = (np.abs(shifts) / sizes * cut_before[..., ::-1]).sum(-1)
    may_jump = plausible & (new | (resting & ~cut_before.any(-1)))
    costs = np.minimum(costs, np.where(may_jump, JUMP + 0.1 * (speeds + backwards) + 0.2 * sideways, np.inf))
    return costs + looks + 0.1 * missed + np.array([[0.1 / track.hits] for track in tracks])


def _is_outside(boxes: np.ndarray, step: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Tell for each box whether this step takes its centre out of the zone."""
    centres = centre(boxes) + step
    return ((centres < 0) | (centres > size)).any(-1)


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[..., 0], vectors[..., 1])
