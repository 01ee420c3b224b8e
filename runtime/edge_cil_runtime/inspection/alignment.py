"""Chooses the window in which a picture looks most like a product's good photos: upright, centred and as large."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from edge_cil_runtime.inspection.part import (
    ANGLES,
    DIRECTIONS,
    SIDE,
    SIGNATURE_SHAPE,
    Part,
    correlations,
    find_part,
    frame_signature,
    thumbnail_of,
)
from edge_cil_runtime.inspection.window import UNTILED, Grid, Window, grid_for, scaled
from edge_cil_runtime.model.store import Arrays

SMALL = 1 / 3  # a part whose circle covers less than this of the picture is cropped to
TINY = 0.05  # and below this, it is located again in a crop
CLOSE_UP = 1.15 * np.array([-1, -1, 1, 1])  # the box of that crop, in radii
SEARCH = 1.6 * np.array([-1, -1, 1, 1])  # the box in which a small part is located more exactly
MATCH = 0.5  # the least correlation at which two signatures show the same thing
CLEARLY = 0.15  # a turn must improve the correlation by this much
MOST = 0.75  # of the good photos must show a part, for it to count as one
NEARLY_SQUARE = math.radians(7)  # a part this close to a quarter turn is not turned further
SAME_SCALE, SAME_SHAPE = 1.3, 1.15  # ratios of sizes, and of aspect ratios
SAME_PLACE = 0.15  # a fraction of the picture


@dataclass(frozen=True, eq=False)
class Picture:
    """A picture as it was taken, with no correction of its light."""

    image: Image.Image
    pixels: np.ndarray  # all of it at the network's size, as [side, side, 3]

    @classmethod
    def of(cls, image: Image.Image, side: int) -> "Picture":
        return cls(image, scaled(image, side))

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    @cached_property
    def thumbnail(self) -> np.ndarray:
        return thumbnail_of(Image.fromarray(self.pixels))

    @cached_property
    def part(self) -> Part | None:
        part = find_part(self.thumbnail, self.size)
        if not part or _coverage(part, self.size) >= TINY:
            return part
        window = Window.around(part, 0, SEARCH)
        exact = find_part(window.cut(self.image, SIDE).astype(np.float32), window.size)
        if not exact:
            return part
        return replace(
            exact, centre=window.corner + exact.centre, reach=exact.reach + (window.corner / DIRECTIONS).real
        )

    def view(self, window: Window) -> np.ndarray:
        """Return a window as the network's input. For the whole picture, it is the very array `pixels`."""
        return self.pixels if window == Window.whole(self.size) else window.cut(self.image, len(self.pixels))


def pose_of(view: np.ndarray, window: Window, grid: Grid) -> Arrays:
    """Describe a good photo's window, so that other pictures can be aligned with it."""
    small = thumbnail_of(Image.fromarray(view))
    (width, height), part = window.size, find_part(small, window.size)
    x, y, radius = (part.centre.real, part.centre.imag, part.radius) if part else (0, 0, 1)
    return {
        "signatures": np.stack([frame_signature(small), part.signature if part else np.zeros(SIGNATURE_SHAPE, "f4")]),
        "box": np.array([-x, -y, width - x, height - y], np.float32) / np.float32(radius),
        "grid": np.array(grid, np.int32),
        "close_up": np.array([window.painted]),
    }


class Aligner:
    """Holds the poses of a product's good photos, of which there is at least one."""

    def __init__(self, poses: Sequence[Arrays]) -> None:
        signatures = np.reshape([one["signatures"] for one in poses], (-1, 2, *SIGNATURE_SHAPE))
        boxes, has_part = np.reshape([one["box"] for one in poses], (-1, 4)), signatures[:, 1].any((1, 2))
        self._frames, self._parts = np.fft.rfft(signatures[:, 0]), np.fft.rfft(signatures[has_part, 1])
        self._aspects = (boxes[:, 2] - boxes[:, 0]) / (boxes[:, 3] - boxes[:, 1])
        # A part that shows in only a few of the photos is a mark on a surface.
        self._boxes = boxes[has_part] if has_part.mean() >= MOST else None
        # Paint looks new beside good photos that have none, so either all windows get it or none does.
        self._close_up = 2 * sum(bool(one["close_up"][0]) for one in poses) > len(poses)
        grids = Counter(tuple(one["grid"].tolist()) for one in poses)
        self.grid: Grid = max(sorted(grids), key=grids.__getitem__)

    def windows(self, picture: Picture) -> list[Window]:
        """Return the window on the whole part and then its tiles, if it has any."""
        window = self._align(picture)
        return [window, *(() if self.grid == UNTILED else window.tiles(self.grid))]

    def _align(self, picture: Picture) -> Window:
        if self._boxes is None or not (part := picture.part):
            return Window.whole(picture.size, self._quarter_turns(picture))
        matches = correlations(part.signature, self._parts)
        step = _best_turn(matches.max(0))
        angle, quarters = 2 * math.pi * step / ANGLES, round(4 * step / ANGLES)
        whole = Window.whole(picture.size, quarters % 4)
        is_square = abs(angle - quarters * math.pi / 2) <= NEARLY_SQUARE
        if is_square and not self._close_up and _lies_as_in(self._boxes, part, whole):
            return whole
        box = self._boxes[matches[:, step].argmax()]
        return Window.around(part, angle, box, self._close_up)

    def _quarter_turns(self, picture: Picture) -> int:
        matches = correlations(frame_signature(picture.thumbnail), self._frames)[:, :: ANGLES // 4].max(0)
        aspect = picture.size[0] / picture.size[1]
        upright, sideways = (_is_near(self._aspects, one).any() for one in (aspect, 1 / aspect))
        if sideways and not upright and _is_near(self._aspects, 1 / aspect).all():
            return 1 if matches[1] >= matches[3] else 3
        return _best_turn(matches * [1, sideways, 1, sideways])


def first_pose(pictures: Sequence[Picture]) -> Arrays:
    """Choose the pose of a new product from its first few photos. A typical one of them says what is upright."""
    found = sorted(((one, one.part) for one in pictures if one.part), key=lambda one: _coverage(one[1], one[0].size))
    typical = found[len(found) // 2] if len(found) >= MOST * len(pictures) else None
    if typical and _coverage(typical[1], typical[0].size) < SMALL:
        picture, window = typical[0], Window.around(typical[1], 0, CLOSE_UP, painted=True)
    else:
        picture = sorted(pictures, key=lambda one: one.size[0] / one.size[1])[len(pictures) // 2]
        window = Window.whole(picture.size)
    return pose_of(picture.view(window), window, grid_for(window.size))


def _coverage(part: Part, size: tuple[int, int]) -> float:
    return math.pi * part.radius**2 / math.prod(size)


def _best_turn(matches: np.ndarray) -> int:
    return int(matches.argmax()) if matches.max() >= max(MATCH, matches[0] + CLEARLY) else 0


def _is_near(values: np.ndarray, value: np.ndarray | float, ratio: float = SAME_SCALE) -> np.ndarray:
    return np.abs(np.log(values / value)) < math.log(ratio)


def _lies_as_in(boxes: np.ndarray, part: Part, window: Window) -> bool:
    """Return whether any good photo shows the part about as large, as stretched, and in about the same place."""
    sizes, centre = boxes[:, 2:] - boxes[:, :2], np.array(window.fractions(np.array(part.centre)))
    same_place = np.abs(-boxes[:, :2] / sizes - centre) < SAME_PLACE
    same_size = _is_near(sizes, np.array(window.size) / part.radius)
    same_shape = _is_near(sizes[:, 0] / sizes[:, 1], window.size[0] / window.size[1], SAME_SHAPE)
    return bool(((same_place & same_size).all(1) & same_shape).any())
