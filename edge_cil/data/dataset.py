"""Reads DATA: a folder for each class, split folders such as `train/` and `test/`, or a CSV file."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from edge_cil.data.columns import ROBOFLOW_TABLE
from edge_cil.data.splits import CHOICES, WORDS, Split, has_train_and_another, recognise_splits
from edge_cil.data.table import Entry, read_table
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import find_images, is_hidden, is_image_name
from edge_cil_runtime.limits import MAX_CLASSES
from edge_cil_runtime.model.names import clean_name, name_key

log = logging.getLogger("edge_cil")

Dataset = dict[str, list[Path]]  # images by class name


def read_dataset(data: str | os.PathLike[str], split: Split) -> Dataset:
    """Return one split's images. Classes are sorted by name and images by path, which seeded runs rely on."""
    path = Path(data)
    if not path.exists():
        raise EdgeCilError(f"{path}: no such folder or file")
    if not path.is_dir():
        dataset = _group(_choose_rows(path, read_table(path), split))
    elif splits := _split_folders(path):
        dataset = _read_split_folder(path, splits, split)
    else:
        dataset = _read_folder(path)
    if not dataset:
        raise _no_classes(path)
    _check_count(path, len(dataset))
    return {name: sorted(set(dataset[name])) for name in sorted(dataset, key=name_key)}


def _check_count(data: Path, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise EdgeCilError(f"{data} has {classes:,} classes; a model holds at most {MAX_CLASSES:,}")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def _loose_images(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_image_name(path.name)]


def _tables(*folders: Path) -> list[Path]:
    paths = (path for folder in folders for path in sorted(folder.iterdir()))
    return [path for path in paths if path.suffix.lower() in (".csv", ".tsv") and not is_hidden(path.name)]


def _no_classes(path: Path, *also_searched: Path) -> EdgeCilError:
    if not path.is_dir():
        return EdgeCilError(f"{path} has no row with a class")
    tables = _tables(path, *also_searched)
    hint = f", or give a table as DATA, such as {tables[0]}" if tables else ""
    return EdgeCilError(f"{path} holds no class folders; put each class's images in a folder of its name{hint}")


def _split_folders(folder: Path) -> dict[Path, str]:
    """Each subfolder that is a split. Empty if the subfolders are classes, one of which may be "train" or "valid"."""
    inside = _subfolders(folder)
    splits = {folder / name: split for name, split in recognise_splits([path.name for path in inside]).items()}
    has_classes = any(_subfolders(path) or _tables(path) for path in splits)
    only_splits = len(splits) == len(inside)
    are_splits = (has_classes and (only_splits or len(splits) > 1)) or (only_splits and _tables(folder))
    return splits if are_splits or has_train_and_another(splits.values()) else {}


def _read_split_folder(root: Path, splits: dict[Path, str], wanted: Split) -> Dataset:
    """Read the first split that can serve and has labels."""
    choices = [path for choice in CHOICES[wanted] for path, split in splits.items() if split == choice]
    if not choices:
        raise EdgeCilError(f"{root} has no {wanted} folder; give the folder that holds the classes as DATA")
    trained = {name_key(one.name) for path, split in splits.items() if split == "train" for one in _subfolders(path)}
    for path in choices:
        # A lone folder that is no class of the training split, such as test/images, holds unlabelled images.
        names = {name_key(one.name) for one in _subfolders(path)}
        is_wrapper = len(names) == 1 and bool(trained) and not names <= trained and path != choices[-1]
        if not is_wrapper and (dataset := _read_folder(path)):
            if path != choices[0]:
                log.warning("%s has no labels; using %s", choices[0], path)
            return dataset
    raise _no_classes(choices[0], root)


def _choose_rows(table: Path, entries: list[Entry], wanted: Split) -> list[Entry]:
    present = {entry.split for entry in entries}
    if present <= {None}:
        _warn_of_split_folders(table, entries)
        return entries
    if odd := [entry for entry in entries if entry.split not in WORDS.values()]:
        raise EdgeCilError(f"{table}, line {odd[0].line}: the split must be train, test or val, not {odd[0].split!r}")
    for choice in CHOICES[wanted]:
        if choice in present:
            return [entry for entry in entries if entry.split == choice]
    raise EdgeCilError(f"{table} has no row whose split is {wanted} and that has a class")


def _warn_of_split_folders(table: Path, entries: list[Entry]) -> None:
    folders = {name for entry in entries for name in entry.path.parent.parts if name != entry.label}
    if has_train_and_another(recognise_splits(folders - set(table.parent.parts)).values()):
        log.warning('%s lists training and test folders, but has no "split" column, so every row is used', table)


def _read_folder(folder: Path) -> Dataset:
    """Empty if the folder has no labelled images."""
    classes = _subfolders(folder)
    if not classes and (folder / ROBOFLOW_TABLE).is_file():
        return _group(read_table(folder / ROBOFLOW_TABLE))
    _check_count(folder, len(classes))
    dataset: Dataset = {}
    spellings: dict[str, str] = {}
    for path in classes:
        name, images = clean_name(path.name), find_images(path)
        if (other := spellings.setdefault(name_key(name), name)) != name:
            raise EdgeCilError(f"{path} and {other} differ only in letter case; rename or merge them")
        if not images:
            raise EdgeCilError(f"class folder {path} holds no images")
        dataset.setdefault(name, []).extend(images)
    if len(classes) == 1 and len(_subfolders(classes[0])) > 1 and not _loose_images(classes[0]):
        log.warning("reading all of %s as one class; if its folders are the classes, give it as DATA", classes[0])
    if classes and (loose := _loose_images(folder)):
        log.warning("skipping %d images in %s that are in no class folder", len(loose), folder)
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
