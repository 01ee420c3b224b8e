"""Draws boxes and labels on a picture, for `predict --save` and for saved video."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.inspection.verdict import Verdict, VerdictFields, heat_map

Colour = tuple[int, int, int]

KNOWN, UNKNOWN, ALERT, PLAIN = (110, 231, 160), (251, 191, 36), (248, 113, 113), (226, 232, 240)
BACKDROP = (15, 23, 42, 200)
WARM, HOT, HEAT_OPACITY = (255, 220, 0), (255, 0, 0), 0.55
HEAT_RANGE = 0.85, 1.3  # the anomaly scores at which the tint begins, and is fully red
LEAST_TEXT = 12  # pixels


def caption(label: str | None, confidence: float, inspected: VerdictFields | None = None) -> tuple[str, Colour]:
    """Return an answer's text and its colour."""
    if inspected and (verdict := inspected.describe()):
        colours = {True: ALERT, False: KNOWN, None: UNKNOWN}
        return f"{label or 'unknown'}  {verdict}", colours[inspected.defect]
    return ("unknown", UNKNOWN) if label is None else (f"{label}  {confidence:.0%}", KNOWN)


def draw_banner(image: Image.Image, title: tuple[str, Colour], detail: tuple[str, Colour] | None = None) -> None:
    """Write a line across the top, and optionally a smaller one below it."""
    size, draw = max(LEAST_TEXT, min(image.size) // 20), ImageDraw.Draw(image, "RGBA")
    draw.rectangle((0, 0, image.width, (2.7 if detail else 1.7) * size), fill=BACKDROP)
    draw.text((size / 2, size / 4), *title, font_for(title[0], size))
    if detail:
        draw.text((size / 2, 1.6 * size), *detail, font_for(detail[0], 2 * size // 3))


def draw_box(image: Image.Image, box: Sequence[float], text: str = "", colour: Colour = PLAIN) -> None:
    """Outline a box, given as left, top, right and bottom. Its text goes above it, as far as the picture allows."""
    size, draw = max(LEAST_TEXT, min(image.size) // 36), ImageDraw.Draw(image, "RGBA")
    draw.rectangle(tuple(box), outline=colour, width=size // 6)
    if text:
        font = font_for(text, size)
        width, height = draw.textlength(text, font) + size / 2, 1.4 * size
        left, top = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        draw.rectangle((left, top, left + width, top + height), fill=BACKDROP)
        draw.text((left + size / 4, top + size / 10), text, colour, font)


def draw_objects(image: Image.Image, objects: Iterable[FoundObject], scale: tuple[float, float] = (1, 1)) -> None:
    """Draw each object. `scale` is the picture's width and height over those of the source that the boxes refer to."""
    for one in objects:
        text, colour = caption(one.label, one.confidence, one.inspected)
        box = [side * factor for side, factor in zip(one.box, scale * 2, strict=True)]
        draw_box(image, box, text if one.id is None else f"#{one.id} {text}", colour)


def draw_inspection(image: Image.Image, verdicts: Sequence[Verdict]) -> None:
    """Tint a picture of the source by its heat map, from clear through yellow to red, and outline each defect."""
    if not verdicts:
        return
    scores = heat_map(verdicts, image.size)
    start, end = HEAT_RANGE
    worst = max(end, float(scores.max()))
    levels = Image.fromarray(
        (np.interp(scores, (min(1, max(start, worst * start / end)), worst), (0, 255))).astype(np.uint8)
    )
    tint = ImageOps.colorize(levels, WARM, HOT)
    image.paste(tint, mask=levels.point(lambda level: min(2 * level, 255) * HEAT_OPACITY))
    scale = np.divide(image.size, verdicts[0].source_size)
    for defect in (defect for verdict in verdicts for defect in verdict.defects()):
        draw_box(image, np.multiply(defect.box, np.tile(scale, 2)).tolist(), f"{defect.score:.2f}", ALERT)


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return _font(frozenset(character for character in text if not character.isascii()), size)


@lru_cache(maxsize=256)
def _font(characters: frozenset[str], size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has only ASCII, so the system is asked for one that also has these characters."""
    if not characters or not shutil.which("fc-match"):
        return ImageFont.load_default(size)
    pattern = "sans:charset=20-7e " + " ".join(f"{ord(character):x}" for character in characters)
    found = subprocess.run(["fc-match", "--format=%{file}", pattern], capture_output=True, text=True).stdout
    return ImageFont.truetype(found, size) if found else ImageFont.load_default(size)
