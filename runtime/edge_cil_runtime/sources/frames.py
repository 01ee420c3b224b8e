"""A frame, a source of frames, and the region of a frame that the model sees."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Literal

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.sources.redaction import identity_of, is_fingerprint

Roi = tuple[float, float, float, float]  # x, y, width and height: in pixels, or in fractions if none is above 1


@dataclass(frozen=True)
class Frame:
    source: str
    index: int
    time: float  # seconds into the stream
    picture: ImageLike  # an RGB array from a camera or video, or a path from a folder
    # When the exposure began, on perf_counter's clock. Where a camera has to estimate it, it errs on the early side.
    captured: float = field(default_factory=perf_counter)


@dataclass(frozen=True)
class Source:
    name: str  # for people to read, so it holds no secrets
    kind: Literal["camera", "video", "folder"]
    fps: float
    # Reads until the source ends, or the flag is set. It may hold a URL's password, so it is not printed.
    read: Callable[[threading.Event], Iterator[Frame | Event]] = field(repr=False)
    length: int | None = None  # in frames, where the source states it
    pixel_aspect: float = 1.0  # a pixel's width over its height, as a player shows it
    identity: str | None = None  # only where the name is ambiguous; it holds no secrets either
    former_key: str | None = None  # under which earlier versions stored what it keeps; it depends on the password

    @property
    def key(self) -> str:
        """What tells this source from all others, to store its region and to name its MQTT client."""
        return self.identity or self.name


def keyed_without_password(source: Source, text: str) -> Source:
    """Let a camera that was opened from this URL or pipeline keep what it stores when its password changes."""
    if source.identity and is_fingerprint(source.identity) and (identity := identity_of(text)) != source.identity:
        return replace(source, identity=identity, former_key=source.identity)
    return source


def plausible_fps(stated: float | None, default: float) -> float:
    """Drivers and containers that do not know their frame rate state 0, -1 or their clock's rate."""
    return float(stated) if stated and 0 < stated < 1000 else default


@dataclass(frozen=True)
class Region:
    """The part of the frame that the model sees, in fractions of the frame, so that it survives a change of size."""

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        inside = self.x + self.width <= 1.0001 and self.y + self.height <= 1.0001
        if not (inside and 0 <= self.x < 1 and 0 <= self.y < 1 and self.width > 0 and self.height > 0):
            raise EdgeCilError("the region of interest must have an area, and lie inside the frame")

    @classmethod
    def of(cls, roi: Roi, size: tuple[int, int]) -> "Region":
        """Convert a region as users give it, for a frame of this width and height."""
        width, height = (1, 1) if max(roi) <= 1 else size
        try:
            if max(roi) > 1 and 0 < min(roi[2:]) <= 1:
                raise EdgeCilError("the region of interest mixes pixels and fractions, so it is one pixel across")
            return cls(roi[0] / width, roi[1] / height, roi[2] / width, roi[3] / height)
        except EdgeCilError as error:
            raise EdgeCilError(f"{error}: {','.join(f'{n:g}' for n in roi)} in {size[0]}x{size[1]}") from error

    def box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return left, top, right and bottom, in pixels."""
        width, height = size
        left, top = min(round(self.x * width), width - 1), min(round(self.y * height), height - 1)
        right, bottom = round((self.x + self.width) * width), round((self.y + self.height) * height)
        return left, top, min(width, max(right, left + 1)), min(height, max(bottom, top + 1))
