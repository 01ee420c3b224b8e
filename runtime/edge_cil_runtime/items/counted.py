"""Things that were counted while they were still in view. They must not count again after a break in the stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edge_cil_runtime.found import Box
from edge_cil_runtime.items.boxes import clipped, covered, moved, rounded
from edge_cil_runtime.items.matching import colours_of

ALIKE = 0.9  # the least similarity of one thing's colours before and after a break
IN_VIEW = 0.3  # of its box
STOPS = 32  # moments of the break at which a belt may have stopped


@dataclass(frozen=True)
class Counted:
    label: str | None
    box: Box
    velocity: tuple[float, float]  # pixels a second
    colours: tuple[float, ...]  # as `colours_of` gives them

    @classmethod
    def of(cls, label: str | None, box: Box, velocity: np.ndarray | None, colours: np.ndarray) -> "Counted":
        right, down = (0.0, 0.0) if velocity is None else velocity.tolist()
        return cls(label, box, (right, down), tuple(colours.astype(float).round(3).tolist()))

    def shifted(self, shift: np.ndarray) -> "Counted":
        return replace(self, box=rounded(moved(np.array(self.box), shift)))

    def likeness(self, picture: np.ndarray) -> float | None:
        """Return how much the picture looks like it within its box, or None if that is out of view."""
        box, size = np.array(self.box), np.array(picture.shape[1::-1])
        if covered(box, np.array([0, 0, *size])) < IN_VIEW:
            return None
        return float(colours_of(picture, rounded(clipped(box, size))) @ self.colours)


class Sightings(NamedTuple):
    """The counted things that are still in view after a break, at their new places."""

    if_standing: list[Counted]  # the belt has stopped at the moment that fits the picture best
    if_running: list[Counted]  # they have moved on at their velocities, unless that does not fit the picture


def find_again(things: Sequence[Counted], picture: np.ndarray, seconds: float) -> Sightings:
    """Look for things in the first picture after a break of this many seconds."""

    def after(moving: float) -> list[tuple[Counted, float]]:
        expected = (one.shifted(np.multiply(one.velocity, moving)) for one in things)
        return [(one, likeness) for one in expected if (likeness := one.likeness(picture)) is not None]

    speed = max([1.0, *(float(np.hypot(*one.velocity)) for one in things)])
    stops = np.linspace(0, min(seconds, max(picture.shape) / speed), STOPS)
    stopped = max(map(after, stops), key=lambda found: sum(max(0, likeness - ALIKE) for _, likeness in found))
    moved_on = after(seconds)
    standing, running = ([one for one, likeness in found if likeness >= ALIKE] for found in (stopped, moved_on))
    return Sightings(standing, running if 2 * len(running) > len(moved_on) else standing)
