"""LAMDA-PILOT's protocol: which images train and which test, and the classes of each task."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from edge_cil.benchmark.settings import ProtocolSettings
from edge_cil.data.dataset import Dataset, read_dataset
from edge_cil.training.settings import CLASSES_PER_TASK
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import digest_of
from edge_cil_runtime.model.names import name_key, no_such_class

Tasks = list[list[str]]


class FileKeys(dict[Path, str]):
    """Digests of the files' content, which identify them on any machine and at any path."""

    def __missing__(self, path: Path) -> str:
        self[path] = digest_of(path.read_bytes())
        return self[path]


@dataclass
class Data:
    train: Dataset = field(default_factory=dict)
    test: Dataset = field(default_factory=dict)
    groups: Tasks = field(default_factory=list)  # the classes of each DATA
    sources: dict[str, str] = field(default_factory=dict)  # each class's DATA
    keys: FileKeys = field(default_factory=FileKeys)

    def content(self, dataset: Dataset, names: Sequence[str]) -> list[tuple[str, list[str]]]:
        return [(name, [self.keys[path] for path in dataset[name]]) for name in names]


def read_data(arguments: Sequence[str], settings: ProtocolSettings) -> Data:
    """Each argument is DATA, or DATA:N for its first N classes. With several, a class name starts with its DATA."""
    data = Data()
    for argument in arguments:
        source, count = _parse(argument)
        train = read_dataset(source, "train")
        if count is not None and not 0 < count <= len(train):
            raise EdgeCilError(f"{argument}: {source} has {len(train)} classes")
        test = {} if settings.holdout else {name_key(name): x for name, x in read_dataset(source, "test").items()}
        data.groups.append([])
        for own_name in sorted(train)[:count]:  # by code point, as torchvision numbers them
            name = f"{Path(os.path.abspath(source)).name}/{own_name}" if len(arguments) > 1 else own_name
            if name in data.train:
                raise EdgeCilError(f"two DATA give the class {name}; their folders need different names")
            learned, tested = _split(train[own_name], test.get(name_key(own_name), []), settings.holdout, data.keys)
            if not tested:
                lack = "too few images to hold any out" if settings.holdout else "no test images"
                raise EdgeCilError(f"class {own_name!r} of {source} has {lack}")
            if not set(learned).isdisjoint(tested):
                raise EdgeCilError(f"{source} has no test images of its own; give --holdout, such as --holdout 0.2")
            data.train[name] = _part(learned, settings.fraction, data.keys)
            data.test[name] = _part(tested, settings.test_fraction, data.keys)
            data.sources[name] = os.path.realpath(source)
            data.groups[-1].append(name)
    return data


def plan_tasks(groups: Tasks, settings: ProtocolSettings, seed: int) -> Tasks:
    if settings.class_order:
        groups = _read_order(Path(settings.class_order), [name for group in groups for name in group])
    elif len(groups) == 1 and settings.shuffle:
        groups = [[groups[0][index] for index in np.random.RandomState(seed).permutation(len(groups[0]))]]
    tasks = list(groups)
    if len(groups) == 1 or settings.increment or settings.init:
        names, increment = [name for group in groups for name in group], settings.increment or CLASSES_PER_TASK
        if settings.init > len(names):
            raise EdgeCilError(f"the first task cannot have {settings.init} classes: there are {len(names)}")
        bounds = [0, *range(settings.init or increment, len(names), increment), len(names)]
        tasks = [names[start:end] for start, end in pairwise(bounds)]
    if settings.first_task > len(tasks):
        raise EdgeCilError(f"task {settings.first_task} cannot come first: there are {len(tasks)}")
    return [tasks.pop(settings.first_task - 1), *tasks]


def _parse(argument: str) -> tuple[str, int | None]:
    counted = re.fullmatch(r"(.+):([0-9]+)", argument)
    return (counted[1], int(counted[2])) if counted and not os.path.exists(argument) else (argument, None)


def _split(train: list[Path], test: list[Path], holdout: float, keys: FileKeys) -> tuple[list[Path], list[Path]]:
    if not holdout:
        return train, test
    distinct = sorted(
        {keys[path]: path for path in train}.values(), key=keys.__getitem__
    )  # a duplicate must not land in both splits
    kept = max(1, len(distinct) - max(1, round(holdout * len(distinct))))
    return distinct[:kept], distinct[kept:]


def _part(paths: list[Path], share: float, keys: FileKeys) -> list[Path]:
    """Choose the same images for every seed. A larger fraction includes a smaller one."""
    return sorted(sorted(paths, key=keys.__getitem__)[: max(1, round(share * len(paths)))])


def _read_order(path: Path, known: Sequence[str]) -> Tasks:
    content = path.read_bytes()
    try:
        lines = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except UnicodeError as error:
        raise EdgeCilError(f"{path} is not UTF-8 text") from error
    spellings, listed = {name_key(name): name for name in known}, set()

    def find(line: str) -> str:
        if name_key(line) not in spellings:
            raise EdgeCilError(f"{path}: {no_such_class(line.strip(), known)}")
        if name_key(line) in listed:
            raise EdgeCilError(f"{path} names {line.strip()!r} twice")
        listed.add(name_key(line))
        return spellings[name_key(line)]

    tasks = [list(map(find, run)) for filled, run in groupby(lines, lambda line: bool(line.strip())) if filled]
    if not tasks:
        raise EdgeCilError(f"{path} names no classes")
    return tasks
