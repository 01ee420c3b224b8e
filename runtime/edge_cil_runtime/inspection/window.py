"""A turned rectangle in a picture, and the network inputs that show it."""

import cmath
import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from edge_cil_runtime.inspection.part import DIRECTIONS, Part

Grid = tuple[int, int]  # tiles across and down

UNTILED = (1, 1)
LARGE_SIDES = (1400, 2100)  # pictures at least this long get two tiles along that side, and three
WIDE = 3  # a picture with a higher aspect ratio is tiled too
MOST_TILES = 9
HEADROOM = 1.5  # a large picture is first averaged down by a whole factor, to at least this times the size wanted
FEATHER, NEAR = 0.1, 1.3  # in radii: where the paint around a part is opaque, and where a piece of it may be missing
OVERLAP = 0.06  # of a tile on each side, so that no defect is seen only in halves


@dataclass(frozen=True)
class Window:
    """Points are complex numbers x + iy, in the picture's pixels."""

    corner: complex  # the one that is at the top left once the window is upright
    across: complex  # its top edge
    down: complex  # its left edge
    part: Part | None = None  # with one, only the part is judged
    painted: bool = False  # whether all that is around the part is painted over

    @classmethod
    def whole(cls, size: tuple[float, float], quarter_turns: int = 0) -> "Window":
        """The whole of a picture that has been turned clockwise by these quarters."""
        window = cls(0, size[0], 1j * size[1])
        for _ in range(quarter_turns):
            window = cls(window.corner + window.across, window.down, -window.across)
        return window

    @classmethod
    def around(cls, part: Part, angle: float, box: np.ndarray, painted: bool = False) -> "Window":
        """`box` is the window's left, top, right and bottom, in radii from the part's centre."""
        left, top, right, bottom = map(float, box)
        unit = cmath.rect(part.radius, angle)
        corner = part.centre + unit * complex(left, top)
        return cls(corner, unit * (right - left), unit * 1j * (bottom - top), part, painted)

    @property
    def size(self) -> tuple[float, float]:
        return abs(self.across), abs(self.down)

    def point(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Convert fractions of the window to the picture's pixels."""
        return self.corner + x * self.across + y * self.down

    def fractions(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `point`."""
        return ((points - self.corner) / self.across).real, ((points - self.corner) / self.down).real

    def tiles(self, grid: Grid) -> list["Window"]:
        return [
            replace(
                self,
                corner=self.corner + left * self.across + top * self.down,
                across=(right - left) * self.across,
                down=(bottom - top) * self.down,
            )
            for top, bottom in _spans(grid[1])
            for left, right in _spans(grid[0])
        ]

    def shown(self, side: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return which cells of a square grid on the window show the part, and which lie near it, each as [cells]."""
        if not self.part:
            return None
        points, slack = self._centres(side).ravel(), max(self.size) / side / 2
        return _beyond(self.part, points) < slack, np.abs(points - self.part.centre) < NEAR * self.part.radius + slack

    def cut(self, image: Image.Image, side: int) -> np.ndarray:
        """Return the window upright, as [side, side, 3]."""
        # A transform does not filter, so it keeps the scale, and only `reduce` and `resize` shrink.
        factor = max(1, int(min(self.size) / (HEADROOM * side)))
        image, scale = image.reduce(factor) if factor > 1 else image, 1 / factor
        width, height = (max(1, round(scale * one)) for one in self.size)
        across, down, corner = scale * self.across / width, scale * self.down / height, scale * self.corner
        matrix = across.real, down.real, corner.real, across.imag, down.imag, corner.imag
        fill = self.part.background if self.part else None
        upright = image.transform(
            (width, height), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor=fill
        )
        pixels = scaled(upright, side)
        if not (self.part and self.painted):
            return pixels
        # Rails, seams and neighbours would turn with the part, and so look new.
        cover = (_beyond(self.part, self._centres(side)) / (FEATHER * self.part.radius)).clip(0, 1)[..., None]
        return np.rint(pixels + cover * (np.array(self.part.background) - pixels)).astype(np.uint8)

    def _centres(self, side: int) -> np.ndarray:
        steps = (np.arange(side) + 0.5) / side
        return self.point(*np.meshgrid(steps, steps))


def scaled(image: Image.Image, side: int) -> np.ndarray:
    return np.array(image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=HEADROOM))


def grid_for(size: tuple[float, float]) -> Grid:
    """Choose the tiles for a window of this size in pixels."""
    long, aspect = max(size), max(size) / min(size)
    along = 1 + sum(long >= side for side in LARGE_SIDES)
    if aspect > WIDE:
        along = min(max(along, math.ceil(aspect / 2)), MOST_TILES)
    other = max(1, round(along / aspect))
    return (along, other) if size[0] >= size[1] else (other, along)


def _beyond(part: Part, points: np.ndarray) -> np.ndarray:
    """Return how far each point lies outside the part's convex hull."""
    along = np.tensordot(np.stack([DIRECTIONS.real, DIRECTIONS.imag], 1), np.stack([points.real, points.imag]), 1)
    return (along.T - part.reach).T.max(0)


def _spans(count: int) -> list[tuple[float, float]]:
    length = min(1, (1 + 2 * OVERLAP) / count)
    return [(float(start), float(start) + length) for start in np.linspace(0, 1 - length, count)]
