"""The source's frames with their answers drawn on, saved as a video."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.drawing import ALERT, PLAIN, Colour, caption, draw_banner, draw_box, draw_inspection, draw_objects
from edge_cil_runtime.images import open_image
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.video_writer import VideoWriter

PHOTO_SIZE = (640, 480)  # of a video that is made from a folder
LINE = (56, 189, 248)  # the counting line's colour


class AnnotatedVideo(Sink):
    """Keeps the source's times, and stretches pixels that are not square, as a player would."""

    needs_pictures = True

    def __init__(self, path: str | Path, fps: float, pixel_aspect: float = 1.0) -> None:
        self._writer, self._pixel_aspect = VideoWriter(path, fps), pixel_aspect
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._size: tuple[int, int] | None = None  # the first frame sets it

    def on_frame(self, results: Sequence[Result]) -> None:
        first = results[0]
        assert first.image is not None and first.time is not None
        image = open_image(first.image, max(PHOTO_SIZE))
        if self._pixel_aspect != 1:
            image = image.resize((round(image.width * self._pixel_aspect), image.height), Image.Resampling.BILINEAR)
        if self._size is None:
            even_size = image.width + image.width % 2, image.height + image.height % 2
            self._size = even_size if isinstance(first.image, np.ndarray) else PHOTO_SIZE
        if image.size != self._size:
            image = ImageOps.contain(image, self._size)
        draw_inspection(image, [verdict for result in results for verdict in result.verdicts])
        annotate(image, first)
        for result in results:
            draw_zone(image, result)
        image = image if image.size == self._size else ImageOps.pad(image, self._size)
        self._writer.write(np.asarray(image), first.time)

    def close(self) -> None:
        self._writer.close()


def draw_zone(image: Image.Image, result: Result) -> None:
    """Draw a result's region, line and objects."""
    if result.region:
        text, colour = _summary(result) if result.zone else ("", PLAIN)
        draw_box(image, result.region.box(image.size), text and f"{result.zone}: {text}", colour)
    if result.line:
        ends = np.multiply(result.line, image.size * 2).tolist()
        ImageDraw.Draw(image).line(ends, LINE, max(2, image.height // 200))
    if result.objects and result.image is not None:
        width, height = picture_size(result.image)
        scale = image.width / width, image.height / height
        for one in result.objects:
            if one.answer or one.confidence:
                draw_objects(image, [one], scale)
            else:  # it has not been classified yet
                draw_box(image, np.multiply(one.box, scale * 2).tolist(), f"#{one.id}")


def annotate(image: Image.Image, result: Result) -> Image.Image:
    """Draw the banner. Zones carry their own captions, so with zones there is none."""
    if not result.zone:
        detail = f"{result.latency_ms:.1f} ms   passes: {result.passes}   adaptation: {result.adaptation}"
        draw_banner(image, _summary(result), (detail, ALERT if result.missed else PLAIN))
    return image


def _summary(result: Result) -> tuple[str, Colour]:
    return (
        (result.totals.message, PLAIN) if result.totals else caption(result.label, result.confidence, result.inspected)
    )
