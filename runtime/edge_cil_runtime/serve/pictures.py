"""Frames as files for a browser."""

import io
import threading
from time import perf_counter, thread_time
from typing import Any

from PIL import Image

from edge_cil_runtime.images import open_image
from edge_cil_runtime.results import Result

PREVIEW_SIDE = 960
PREVIEW_SHARE = 0.05  # the fraction of one core that previews may use, for any frame size and number of viewers


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def small_jpeg(image: Image.Image, side: int) -> bytes:
    scale = min(1, side / max(image.size))
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return encode(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1), "JPEG", quality=80)


class Preview:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._result: Result | None = None
        self._jpeg, self._due = b"", 0.0

    def of(self, result: Result) -> bytes:
        """Return the previous JPEG again while encoding another would take more than PREVIEW_SHARE."""
        assert result.image is not None
        with self._lock:
            if result is not self._result and perf_counter() >= self._due:
                started, spent = perf_counter(), thread_time()
                self._result, self._jpeg = result, small_jpeg(open_image(result.image, PREVIEW_SIDE), PREVIEW_SIDE)
                self._due = started + min(1, (thread_time() - spent) / PREVIEW_SHARE)
            return self._jpeg
