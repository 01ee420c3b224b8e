"""Reads one file of boxes: COCO's JSON, Pascal VOC's XML, or YOLO's text."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from edge_cil.data.files import read_bytes, read_lines
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.teach.boxed import BoxedPhoto

log = logging.getLogger("edge_cil")

FindImage = Callable[..., Path]  # takes the names that a photo may have, the likeliest first
Boxes = list[tuple[str, Sequence[float]]]

VOC_SIDES = ("xmin", "ymin", "xmax", "ymax")


def read_coco(path: Path, find_image: FindImage) -> list[BoxedPhoto]:
    with _parsing(path, "COCO"):
        content = json.loads(read_bytes(path))
        names = {str(one["id"]): str(one["name"]) for one in content["categories"]}
        images = {str(one["id"]): one for one in content["images"]}
        boxes: dict[tuple[str, bool], Boxes] = defaultdict(list)
        for number, one in enumerate(content["annotations"], 1):
            image, category = str(one["image_id"]), str(one["category_id"])
            if image not in images or category not in names:
                raise ValueError(f"annotation {number} refers to an image or a category that is not listed")
            x, y, width, height = map(float, one["bbox"])
            boxes[image, one.get("iscrowd") in (1, "1")].append((names[category], (x, y, x + width, y + height)))
        return [
            BoxedPhoto(
                find_image(one["file_name"]),
                _with_area(boxes[id_, False], path),
                _size(one.get("width"), one.get("height")),
                _with_area(boxes[id_, True], path),
            )
            for id_, one in images.items()
        ]


def read_voc(path: Path, find_image: FindImage) -> BoxedPhoto:
    with _parsing(path, "Pascal VOC"):
        root = ElementTree.fromstring(read_bytes(path).lstrip())
        boxes: Boxes = [
            (one.findtext("name", ""), [float(one.findtext(f"bndbox/{side}", "")) for side in VOC_SIDES])
            for one in root.findall("object")
        ]
        size = _size(root.findtext("size/width"), root.findtext("size/height"))
        return BoxedPhoto(find_image(path.name, root.findtext("filename", "").strip()), _with_area(boxes, path), size)


def read_yolo(path: Path, image: Path, names: Mapping[int, str] | None, keypoints: bool) -> BoxedPhoto:
    """A row is a class's number, and then a box's centre and size or a polygon's points, in fractions of the photo."""
    boxes: Boxes = []
    for line, text in enumerate(read_lines(path), 1):
        if not text.strip():
            continue
        with _parsing(f"{path}, line {line}", "YOLO"):
            number, *values = map(float, text.split())
            if len(values) > 5 and not keypoints:
                xs, ys = zip(*zip(values[::2], values[1::2], strict=True), strict=True)
                box = min(xs), min(ys), max(xs), max(ys)
            else:
                x, y, width, height = values[:4]
                box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            if not all(-0.5 <= side <= 1.5 for side in box):
                raise ValueError("its numbers must be fractions of the photo")
            if not number.is_integer() or number < 0 or (names is not None and number not in names):
                raise ValueError(f"there is no class number {number:g}")
            boxes.append((names[int(number)] if names else f"{number:g}", box))
    return BoxedPhoto(image, _with_area(boxes, path), (1, 1))


@contextmanager
def _parsing(where: object, format_: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise EdgeCilError(f"{where} is not valid {format_}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, ElementTree.ParseError) as error:
        raise EdgeCilError(f"{where} is not valid {format_}: {error}") from error


def _size(width: Any, height: Any) -> tuple[float, float] | None:
    """Some tools write 0, or nothing."""
    size = float(width or 0), float(height or 0)
    return size if min(size) > 0 else None


def _with_area(boxes: Boxes, path: Path) -> Boxes:
    """A stray click in a labelling tool leaves a box with no area."""
    kept = [(label, box) for label, box in boxes if box[0] != box[2] and box[1] != box[3]]
    if len(kept) < len(boxes):
        log.warning("%s: skipping a box that has no area", path)
    return kept
