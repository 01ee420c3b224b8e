"""Frames as files for a browser."""

import io
import threading
from collections.abc import Callable, Sequence
from itertools import count
from time import perf_counter, thread_time, time_ns
from typing import Any

from PIL import Image

from edge_cil_runtime.images import open_image
from edge_cil_runtime.results import Result

PREVIEW_SIDE = 960
PREVIEW_SHARE = 0.05  # the fraction of one core that previews may use, for any frame size, cameras and viewers
LARGE_SIDE = 1280  # of a picture in which boxes are drawn, or defects looked for

_stamps = count(time_ns() // 1000)  # they go on rising after a restart


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """Return a copy that is at most this wide and high."""
    scale = min(1, side / max(image.size))
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)


def encode_preview(image: Image.Image) -> bytes:
    return encode(image, "JPEG", quality=80)


def encode_photo(image: Image.Image, side: int = LARGE_SIDE) -> bytes:
    """Return a JPEG that is good enough to teach from."""
    return encode(shrunk(image, side), "JPEG", quality=95, subsampling=0)


def preview_of(result: Result) -> Image.Image:
    assert result.image is not None
    return shrunk(open_image(result.image, PREVIEW_SIDE), PREVIEW_SIDE)


class Preview:
    """Makes one file of a camera's newest frame for all viewers, and no more often than its share of a core allows."""

    def __init__(self, make: Callable[[Sequence[Result]], bytes], cameras: int) -> None:
        self.stamp, self.content = 0, b""
        self._make, self._share = make, PREVIEW_SHARE / cameras
        self._lock = threading.Lock()
        self._result: Result | None = None
        self._due = 0.0

    def is_stale(self, results: Sequence[Result]) -> bool:
        return results[0] is not self._result and perf_counter() >= self._due

    def of(self, results: Sequence[Result]) -> bytes:
        with self._lock:
            if self.is_stale(results):
                started, spent = perf_counter(), thread_time()
                self.content, self._result, self.stamp = self._make(results), results[0], next(_stamps)
                self._due = started + min(1, (thread_time() - spent) / self._share)
            return self.content
