"""What passes through the frame loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Event
from time import perf_counter
from typing import Any, Literal

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.engine import View
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike

Notice = dict[str, Any]  # a line that is no answer: it has an "event" key, and no "label"


@dataclass(frozen=True)
class Frame:
    source: str
    index: int
    time: float  # seconds into the stream
    picture: ImageLike  # an RGB array from a camera or video; a path from a folder
    captured: float = field(default_factory=perf_counter)


@dataclass(frozen=True)
class Source:
    name: str
    kind: Literal["camera", "video", "folder"]
    fps: float
    read: Callable[[Event], Iterator[Frame | Notice]]  # until it ends, or the event is set
    length: int | None = None

    def is_live(self, realtime: bool) -> bool:
        return realtime or self.kind == "camera"


@dataclass
class Shot:
    """A frame on its way to an answer. One that reuses the last answer has no pixels and no view."""

    frame: Frame
    region: "Region | None" = None
    reused: bool = False
    shrunk: np.ndarray | None = None  # a decoded frame's region, until it has become the pixels
    pixels: np.ndarray | None = None  # the network's input, unadapted
    view: View | None = None
    answer: Answer | None = None
    error: EdgeCilError | None = None
    seconds: float = 0.0  # spent on it so far


@dataclass(frozen=True)
class Region:
    """The part of the frame that the model sees, in shares of the frame, so that it survives a change of size."""

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        inside = self.x + self.width <= 1.0001 and self.y + self.height <= 1.0001
        if not (inside and 0 <= self.x < 1 and 0 <= self.y < 1 and self.width > 0 and self.height > 0):
            raise EdgeCilError("the region of interest must have an area, and lie inside the frame")

    @classmethod
    def of(cls, roi: tuple[float, float, float, float], size: tuple[int, int]) -> "Region":
        """From X, Y, W, H: in pixels of a frame of this size, or in shares if none is above 1."""
        width, height = (1, 1) if max(roi) <= 1 else size
        try:
            return cls(roi[0] / width, roi[1] / height, roi[2] / width, roi[3] / height)
        except EdgeCilError as error:
            raise EdgeCilError(f"{error}: {','.join(f'{n:g}' for n in roi)} in {size[0]}x{size[1]}") from error

    def box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in pixels."""
        width, height = size
        left, top = min(round(self.x * width), width - 1), min(round(self.y * height), height - 1)
        right, bottom = round((self.x + self.width) * width), round((self.y + self.height) * height)
        return left, top, min(width, max(right, left + 1)), min(height, max(bottom, top + 1))
