"""Frames as files for a browser."""

import io
import threading
from time import perf_counter, thread_time
from typing import Any

from PIL import Image

from edge_cil_runtime.images import open_image
from edge_cil_runtime.stream.frames import Shot

PREVIEW_SIDE = 960
PREVIEW_SHARE = 0.05  # of one core, however large the frames and however many watch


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
        self._shot: Shot | None = None
        self._jpeg, self._due = b"", 0.0

    def of(self, shot: Shot) -> bytes:
        """Until the next is due, the last one again."""
        with self._lock:
            if shot is not self._shot and perf_counter() >= self._due:
                started, spent = perf_counter(), thread_time()
                self._shot, self._jpeg = shot, small_jpeg(open_image(shot.frame.picture, PREVIEW_SIDE), PREVIEW_SIDE)
                self._due = started + min(1, (thread_time() - spent) / PREVIEW_SHARE)
            return self._jpeg
