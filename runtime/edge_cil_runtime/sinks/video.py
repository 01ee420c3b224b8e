"""The source's frames with their answers drawn on, saved as a video."""

import shutil
import subprocess
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from edge_cil_runtime.images import open_image
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.video_writer import VideoWriter

PHOTO_SIZE = (640, 480)  # of a video that is made from a folder
KNOWN, UNKNOWN, LATE, PLAIN = (110, 231, 160), (251, 191, 36), (248, 113, 113), (226, 232, 240)  # colours


class AnnotatedVideo(Sink):
    """Keeps the source's times, and stretches pixels that are not square, as a player would."""

    needs_pictures = True

    def __init__(self, path: str | Path, fps: float, pixel_aspect: float = 1.0) -> None:
        self._writer, self._pixel_aspect = VideoWriter(path, fps), pixel_aspect
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._size: tuple[int, int] | None = None  # the first frame sets it

    def on_result(self, result: Result) -> None:
        assert result.image is not None and result.time is not None
        image = open_image(result.image, max(PHOTO_SIZE))
        if self._pixel_aspect != 1:
            image = image.resize((round(image.width * self._pixel_aspect), image.height), Image.Resampling.BILINEAR)
        if self._size is None:
            even_size = image.width + image.width % 2, image.height + image.height % 2
            self._size = even_size if isinstance(result.image, np.ndarray) else PHOTO_SIZE
        if result.region:
            ImageDraw.Draw(image).rectangle(result.region.box(image.size), outline=PLAIN, width=2)
        image = image if image.size == self._size else ImageOps.pad(image, self._size)
        self._writer.write(np.asarray(annotate(image, result)), result.time)

    def close(self) -> None:
        self._writer.close()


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
