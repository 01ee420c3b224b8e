"""Finds the boxes in DATA, in the folder layouts that labelling tools export."""

import logging
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from edge_cil.data.box_formats import read_coco, read_voc, read_yolo
from edge_cil.data.files import file_key, read_bytes, read_lines
from edge_cil.data.splits import CHOICES, WORDS, Split
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import find_images, is_hidden, is_image_name
from edge_cil_runtime.teach.boxed import BoxedPhoto

log = logging.getLogger("edge_cil")

LABEL_FOLDERS = {"labels", "annotations"}
LAYOUT_FOLDERS = LABEL_FOLDERS | {"images", "jpegimages", "data", "default"}  # any other folder may be a class
LAYOUT_DEPTH = 3
YAML = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
YOLO_ROW = re.compile(r"\s*\d+(\.0*)?(\s+[-+.,\deE]+){4,}\s*")


def read_boxes(data: str | os.PathLike[str], split: Split = "train") -> list[BoxedPhoto]:
    """Read photos with their boxes from COCO, YOLO or Pascal VOC files.

    Args:
        data: A folder as a labelling tool exports it, a COCO or VOC file, or YOLO's data.yaml.
        split: "train" or "test", for data that has splits.

    Returns:
        The photos. The list is empty if the data has no such files.

    Example:
        >>> model.teach("fig", edge_cil.read_boxes("nuts/train"))
    """
    path, index = Path(os.path.normpath(data)), cache(_index_images)
    root = path if path.is_dir() else path.parent
    if path.is_file() and path.suffix.lower() not in (".json", ".xml", *YAML):
        return []
    files = [path] if path.is_file() and path.suffix.lower() not in YAML else list(_files(root)) * path.exists()

    def chosen(paths: Sequence[Path]) -> list[Path]:
        return list(paths) if paths == [path] else _choose_split(root, paths, split)

    if coco := [one for one in files if one.suffix.lower() == ".json" and (one == path or _is_coco(one))]:
        return [photo for one in chosen(coco) for photo in read_coco(one, partial(_find_image, one, index))]
    if voc := [one for one in files if one.suffix.lower() == ".xml" and (one == path or _is_voc(one))]:
        return [read_voc(one, partial(_find_image, one, index)) for one in _in_image_set(root, chosen(voc), split)]
    return _read_yolo_data(path, files, split) if path.exists() else []


def boxes_beside(photos: Sequence[Path]) -> list[BoxedPhoto]:
    """Return those of these photos that the files in or next to their folders have boxes for."""
    wanted, found = {os.path.abspath(photo) for photo in photos}, []
    for folder in dict.fromkeys(Path(os.path.abspath(photo)).parent for photo in photos):
        beside = folder.name.casefold() == "jpegimages"
        found += [one for one in read_boxes(folder.parent if beside else folder) if str(one.image) in wanted]
    return found


def _files(folder: Path, depth: int = LAYOUT_DEPTH) -> Iterator[Path]:
    """Yield the files in a folder, and in those below it that are named as splits or as parts of a layout."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name) if folder.is_dir() else ():
        if is_hidden(entry.name):
            continue
        if not entry.is_dir():
            yield folder / entry.name
        elif depth and (entry.name.casefold() in LAYOUT_FOLDERS or _split_of(entry.name)):
            yield from _files(folder / entry.name, depth - 1)


def _split_of(*names: str) -> str | None:
    """Return the split that these names speak of, as train2017 and instances_val.json do."""
    words = re.findall("[a-z]+", " ".join(names).casefold().replace("trainval", "train"))
    return next((WORDS[word] for word in words if word in WORDS), None)


def _choose_split(root: Path, paths: Sequence[Path], wanted: Split) -> list[Path]:
    by_split = defaultdict(list)
    for path in paths:
        parts = path.relative_to(root).parts
        by_split[_split_of(*(parts if path.suffix.lower() == ".json" else parts[:-1]))].append(path)
    if by_split.keys() <= {None}:
        return list(paths)
    for choice in CHOICES[wanted]:
        if choice in by_split:
            return by_split[choice]
    raise EdgeCilError(f"{root} has no {wanted} boxes; give the folder or file that holds the boxes as DATA")


def _in_image_set(root: Path, paths: list[Path], wanted: Split) -> list[Path]:
    """VOC lists each split's photos in a text file."""
    for name in {"train": ("train", "trainval"), "test": ("test", "val")}[wanted]:
        if len(paths) > 1 and (listing := root / "ImageSets" / "Main" / f"{name}.txt").is_file():
            stems = {file_key(line.strip()) for line in read_lines(listing)}
            return [path for path in paths if file_key(path.stem) in stems]
    return paths


def _is_coco(path: Path) -> bool:
    content = read_bytes(path).replace(b"\0", b"")
    return b'"annotations"' in content and b'"images"' in content and b'"bbox"' in content


def _is_voc(path: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>]", read_bytes(path).replace(b"\0", b"")))


def _index_images(folder: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in find_images(folder):
        index[file_key(path.stem)].append(path)
    return index


def _find_image(annotation: Path, index: Callable[[Path], Mapping[str, list[Path]]], *names: str) -> Path:
    """Find a photo by its name, because the folders in a labelling tool's file are often another machine's."""
    annotation = Path(os.path.abspath(annotation))
    base = next(
        (one.parent for one in annotation.parents[:2] if one.name.casefold() in LABEL_FOLDERS), annotation.parent
    )
    split = _split_of(*annotation.relative_to(base).parts)
    for name in map(PureWindowsPath, filter(None, names)):

        def likeness(path: Path, name: PureWindowsPath = name) -> tuple[int, bool, int]:
            same = map(operator.eq, *(map(file_key, reversed(one.parts)) for one in (path, name)))
            same_split = _split_of(*path.relative_to(base).parts[:-1]) == split
            return sum(takewhile(bool, same)), same_split, -len(path.parts)

        if matches := sorted(index(base).get(file_key(name.stem), ()), key=likeness, reverse=True):
            if matches[1:] and likeness(matches[0]) == likeness(matches[1]):
                raise EdgeCilError(f"{annotation}: {str(name)!r} could be {matches[0]} or {matches[1]}")
            return matches[0]
    raise EdgeCilError(f"{annotation} names the photo {names[-1] or names[0]!r}, which is not in {base}")


def _read_yolo_data(path: Path, files: Sequence[Path], split: Split) -> list[BoxedPhoto]:
    root = path if path.is_dir() else path.parent
    given = [path] if path.is_file() else [one for one in files if one.parent == root and one.suffix.lower() in YAML]
    config = next(filter(None, map(_read_yaml, given)), {})
    listed = _listed_images(root, config, split)
    images = listed or [one for one in files if is_image_name(one.name)]
    labels = {image: label for image in images if (label := _label_file(image))}
    if not any(YOLO_ROW.fullmatch(line) for label in labels.values() for line in _first_row(label)):
        if path.is_file():
            raise EdgeCilError(f"{path} leads to no photos with YOLO labels")
        return []
    images = listed or _choose_split(root, images, split)
    names, config = _class_names(next(iter(labels.values())), config)
    if unlabelled := sum(image not in labels for image in images):
        log.warning("%d photos in %s have no label file, and count as background", unlabelled, root)
    return [
        read_yolo(labels[image], image, names, "kpt_shape" in config) if image in labels else BoxedPhoto(image)
        for image in images
    ]


def _first_row(label: Path) -> list[str]:
    return read_bytes(label).replace(b"\0", b"").decode("ascii", "ignore").strip().splitlines()[:1]


def _label_file(image: Path) -> Path | None:
    """It lies beside the photo, or in the same place under `labels` as the photo does under `images`."""
    head, found, tail = f"{os.path.abspath(image.parent)}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
    folders = [Path(head + os.sep, "labels", tail)] * bool(found) + [image.parent]
    paths = (folder / f"{image.stem}{suffix}" for folder in folders for suffix in (".txt", ".TXT"))
    return next(filter(Path.is_file, paths), None)


def _read_yaml(path: Path) -> Mapping[str, Any]:
    """Return YOLO's settings, or nothing if the file holds something else."""
    if b"names" not in (content := read_bytes(path)).replace(b"\0", b""):
        return {}
    import yaml

    try:
        config = yaml.load(content, yaml.BaseLoader)  # it keeps every value as text, so a class may be named "no"
    except yaml.YAMLError as error:
        raise EdgeCilError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return config if isinstance(config, dict) and isinstance(config.get("names"), dict | list) else {}


def _listed_images(root: Path, config: Mapping[str, Any], split: Split) -> list[Path]:
    """Return the photos of the first split in data.yaml whose folders or lists exist here."""
    for entry in filter(None, map(config.get, CHOICES[split])):
        images = []
        for name in map(str, entry if isinstance(entry, list) else [entry]):
            places = (root / str(config.get("path", "")) / name, root / name, root / name.removeprefix("../"))
            if (place := next(filter(Path.exists, places), None)) and place.is_dir():
                images += find_images(place)
            elif place:
                images += filter(Path.is_file, (place.parent / line.strip() for line in read_lines(place)))
        if images:
            return images
    return []


def _class_names(label: Path, config: Mapping[str, Any]) -> tuple[dict[int, str] | None, Mapping[str, Any]]:
    """Return the names by number, from these settings or else from the nearest file that lists them."""
    for folder in () if config else Path(os.path.abspath(label)).parents[:LAYOUT_DEPTH]:
        files = list(_files(folder, 0))
        if config := next(filter(None, (_read_yaml(one) for one in files if one.suffix.lower() in YAML)), {}):
            break
        if listing := next((one for one in files if one.name.casefold() in NAME_FILES), None):
            return dict(enumerate(filter(str.strip, read_lines(listing)))), {}
    if not config:
        log.warning("there is no data.yaml or classes.txt near %s, so the classes are named by number", label.parent)
        return None, {}
    pairs = config["names"].items() if isinstance(config["names"], dict) else enumerate(config["names"])
    return {int(number): name for number, name in pairs if str(number).isdecimal()}, config
