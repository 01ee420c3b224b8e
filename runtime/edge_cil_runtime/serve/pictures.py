"""Frames as files for a browser."""

import io
import threading
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import Any

from PIL import Image

from edge_cil_runtime.images import open_image
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import Result

PREVIEW_SIDE = 960
# The fraction of one core that all previews together may use: while a camera keeps up, and while it drops frames.
PREVIEW_LOAD, BUSY_PREVIEW_LOAD = 0.1, 0.025
LARGE_SIDE = 1280  # of a picture in which boxes are drawn, or defects looked for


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
    """Encodes a camera's newest frame once for all viewers, and no more often than the allowed load permits."""

    def __init__(self, make: Callable[[Sequence[Result]], bytes], pipeline: Pipeline, cameras: int) -> None:
        self.content = b""
        self._make, self._pipeline, self._cameras = make, pipeline, cameras
        self._lock = threading.Lock()
        self._result: Result | None = None
        self._due, self._dropped = 0.0, 0

    def is_stale(self, results: Sequence[Result]) -> bool:
        return results[0] is not self._result and perf_counter() >= self._due

    def of(self, results: Sequence[Result]) -> bytes:
        with self._lock:
            if self.is_stale(results):
                started, spent = perf_counter(), thread_time()
                self.content, self._result = self._make(results), results[0]
                before, self._dropped = self._dropped, self._pipeline.counts["dropped"]
                load = (BUSY_PREVIEW_LOAD if self._dropped > before else PREVIEW_LOAD) / self._cameras
                self._due = started + min(1, (thread_time() - spent) / load)
            return self.content
