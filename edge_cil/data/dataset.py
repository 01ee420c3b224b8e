"""DATA: `<class>/<images>`, a folder with `train/` and `test/` of that form, or a CSV of path and label."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from edge_cil.data.table import Entry, read_table
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import find_images, is_hidden, is_image_name
from edge_cil_runtime.limits import MAX_CLASSES
from edge_cil_runtime.model.names import clean_name, name_key

log = logging.getLogger("edge_cil")

Dataset = dict[str, list[Path]]  # images by class name
Split = Literal["train", "test"]

SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
ALL_SPLIT_NAMES = SPLIT_NAMES["train"] + SPLIT_NAMES["test"]


def read_dataset(data: str | os.PathLike[str], split: Split) -> Dataset:
    """Classes come sorted by name, and so do their images."""
    path = Path(data)
    if not path.exists():
        raise EdgeCilError(f"{path}: no such folder or file")
    if path.is_dir():
        dataset = _read_folder(_split_folder(path, split))
    else:
        dataset = _group(_split_rows(path, read_table(path), split))
        _check_count(path, len(dataset))
    return {name: sorted(set(dataset[name])) for name in sorted(dataset, key=name_key)}


def _check_count(data: Path, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise EdgeCilError(f"{data} has {classes:,} classes; a model holds at most {MAX_CLASSES:,}")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def _loose_images(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_image_name(path.name)]


def _split_folder(folder: Path, split: Split) -> Path:
    """A class may itself be called "train", so a split is one that holds folders, alone or beside another split."""
    inside = {path.name.casefold(): path for path in _subfolders(folder)}
    splits = {name: path for name, path in inside.items() if name in ALL_SPLIT_NAMES}
    nested = any(_subfolders(path) for path in splits.values())
    if not nested or len(splits) < min(2, len(inside)):
        return folder
    for name in SPLIT_NAMES[split]:
        if name in splits:
            return splits[name]
    raise EdgeCilError(f"{folder} has no {split} folder; name the folder that holds the classes")


def _split_rows(table: Path, entries: list[Entry], split: Split) -> list[Entry]:
    present = {entry.split for entry in entries}
    if present == {None}:
        return entries
    if odd := [entry for entry in entries if entry.split not in ALL_SPLIT_NAMES]:
        raise EdgeCilError(f"{table}, line {odd[0].line}: the split must be train, test or val, not {odd[0].split!r}")
    for name in SPLIT_NAMES[split]:
        if name in present:
            return [entry for entry in entries if entry.split == name]
    raise EdgeCilError(f"{table} has no row whose split is {split}")


def _read_folder(folder: Path) -> Dataset:
    dataset: Dataset = {}
    spellings: dict[str, str] = {}
    classes = _subfolders(folder)
    _check_count(folder, len(classes))
    for path in classes:
        name, images = clean_name(path.name), find_images(path)
        if spellings.setdefault(name_key(name), name) != name:
            raise EdgeCilError(
                f"{path} and {spellings[name_key(name)]} differ only in letter case; rename or join them"
            )
        if not images:
            raise EdgeCilError(f"class folder {path} holds no images")
        dataset.setdefault(name, []).extend(images)
    if not dataset:
        raise EdgeCilError(f"{folder} holds no class folders; put each class's images in a folder of its name")
    if len(classes) == 1 and len(_subfolders(classes[0])) > 1 and not _loose_images(classes[0]):
        log.warning("reading all of %s as one class; if its folders are the classes, name it as DATA", classes[0])
    if loose := _loose_images(folder):
        log.warning("passing over %d images in %s that are in no class folder", len(loose), folder)
    return dataset


def _group(entries: Iterable[Entry]) -> Dataset:
    dataset: Dataset = {}
    spellings: dict[str, dict[str, None]] = {}
    for entry in entries:
        typed = spellings.setdefault(name_key(entry.label), {})
        typed[entry.label] = None
        dataset.setdefault(next(iter(typed)), []).append(entry.path)
    for typed in spellings.values():
        if len(typed) > 1:
            log.warning("reading %s as one class", " and ".join(map(repr, typed)))
    return dataset
