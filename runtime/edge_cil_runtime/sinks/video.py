"""The annotated video."""

import shutil
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sources.opencv import file_name, opencv

CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
PHOTO_SIZE = (640, 480)  # of a video made from a folder
KNOWN, UNKNOWN, LATE, PLAIN = (110, 231, 160), (251, 191, 36), (248, 113, 113), (226, 232, 240)


class AnnotatedVideo(Sink):
    needs_pictures = True

    def __init__(self, path: str | Path, fps: float) -> None:
        self._path, self._name, self._fps = Path(path), file_name(path), fps
        if self._path.suffix.lower() not in CODECS:
            raise EdgeCilError(f"cannot write {path}: a video's name must end in {', '.join(CODECS)}")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        opencv()  # to say now if it is missing
        self._writer: Any = None
        self._size = PHOTO_SIZE
        self._written = 0

    def on_result(self, result: Result) -> None:
        cv2, picture = opencv(), result.image
        assert picture is not None and result.frame is not None
        image = open_image(picture, max(PHOTO_SIZE))
        if self._writer is None:
            if isinstance(picture, np.ndarray):
                self._size = (image.width + image.width % 2, image.height + image.height % 2)
            codec = cv2.VideoWriter.fourcc(*CODECS[self._path.suffix.lower()])
            self._writer = cv2.VideoWriter(self._name, codec, self._fps, self._size)
        if not self._writer.isOpened():
            raise EdgeCilError(f"cannot write {self._path}")
        if result.region:
            ImageDraw.Draw(image).rectangle(result.region.box(image.size), outline=PLAIN, width=2)
        image = image if image.size == self._size else ImageOps.pad(image, self._size)
        annotated = cv2.cvtColor(np.asarray(annotate(image, result)), cv2.COLOR_RGB2BGR)
        # An answer also stands for the frames dropped before it, so that the video keeps time.
        while self._written <= result.frame:
            self._writer.write(annotated)
            self._written += 1

    def close(self) -> None:
        if not self._written:
            return
        self._writer.release()
        # OpenCV does not say when a write fails, so the last frame is read back.
        cv2 = opencv()
        capture = cv2.VideoCapture(self._name)
        capture.set(cv2.CAP_PROP_POS_FRAMES, self._written - 1)
        whole = capture.grab() and capture.get(cv2.CAP_PROP_POS_FRAMES) >= self._written
        capture.release()
        if not whole:
            raise EdgeCilError(f"cannot write {self._path} to its end; is the disk full?")


def annotate(image: Image.Image, result: Result) -> Image.Image:
    size = max(12, image.height // 20)
    draw = ImageDraw.Draw(image, "RGBA")
    draw.rectangle((0, 0, image.width, 2.7 * size), fill=(15, 23, 42, 200))
    title = "unknown" if result.label is None else f"{result.label}  {result.confidence:.0%}"
    font = _font(result.label or "", size)
    draw.text((size / 2, size / 4), title, UNKNOWN if result.label is None else KNOWN, font)
    detail = f"{result.latency_ms:.1f} ms   passes: {result.passes}   adaptation: {result.adaptation}"
    draw.text((size / 2, 1.6 * size), detail, LATE if result.missed else PLAIN, _font("", 2 * size // 3))
    return image


@lru_cache(maxsize=256)
def _font(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has only ASCII, so the system is asked for one that has this text's characters."""
    if text.isascii() or not shutil.which("fc-match"):
        return ImageFont.load_default(size)
    pattern = "sans:charset=" + " ".join(f"{ord(character):x}" for character in set(text))
    found = subprocess.run(["fc-match", "--format=%{file}", pattern], capture_output=True, text=True).stdout
    return ImageFont.truetype(found, size) if found else ImageFont.load_default(size)
