"""A counting line, and one object's crossings of it."""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.items.item import Direction


@dataclass(frozen=True)
class Line:
    """A segment, in the pixels of the counter's picture."""

    x1: float
    y1: float
    x2: float
    y2: float

    def __post_init__(self) -> None:
        if not 0 < self.length < np.inf:
            raise EdgeCilError("the line needs two different end points, such as --line 0.5,0,0.5,1")

    @property
    def length(self) -> float:
        return float(np.hypot(self.x2 - self.x1, self.y2 - self.y1))

    @property
    def normal(self) -> np.ndarray:
        return np.array([self.y2 - self.y1, self.x1 - self.x2]) / self.length

    def locate(self, point: np.ndarray) -> tuple[float, float]:
        """Return a point's signed distance from the line, and its place along it: 0 to 1 between the ends."""
        (x, y), offset = self.normal, point - (self.x1, self.y1)
        return float(offset @ (x, y)), float(offset @ (-y, x)) / self.length

    def direction(self, towards: float) -> Direction:
        """Name a crossing to the side whose distances have this sign."""
        x, y = self.normal * towards
        if abs(x) >= abs(y):
            return "right" if x > 0 else "left"
        return "down" if y > 0 else "up"


class Crossings:
    """Follows a centre with hysteresis, so that a box that flickers on the line counts once."""

    def __init__(self, line: Line, start: np.ndarray) -> None:
        self._line = line
        self._last = line.locate(start)
        self._side = 1 if self._last[0] >= 0 else -1
        self._between_ends = False  # where it last passed the line

    def move(self, point: np.ndarray, margin: float) -> Direction | None:
        """Return a direction when the point has crossed the line and is `margin` pixels beyond it."""
        (before, was_at), (distance, at) = self._last, self._line.locate(point)
        self._last = distance, at
        if (before >= 0) != (distance >= 0):
            self._between_ends = 0 <= was_at + (at - was_at) * before / (before - distance) <= 1
        if distance * self._side >= -margin:
            return None
        self._side = -self._side
        return self._line.direction(self._side) if self._between_ends else None
