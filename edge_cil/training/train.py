"""`train`: from DATA to tasks, each committed as it finishes."""

import logging
import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edge_cil.console import progress
from edge_cil.data.dataset import Dataset
from edge_cil.training.backbone import Pretrained, load_pretrained
from edge_cil.training.settings import CLASSES_PER_TASK, TrainSettings, resolve_settings
from edge_cil.training.worker import Advance, Worker, join_ranks
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Manifest, Network
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.probes import empty_pictures
from edge_cil_runtime.teach.draft import Draft

log = logging.getLogger("edge_cil")

STEP_COST = 2.2  # of training on an image, in forward passes; for the time left
MOST_SAVES = 10  # with no adapters, a task is only a point to resume from, and each refits all classes

Images = dict[str, tuple[Path, np.ndarray]]  # each one's path and look, by photo id


class Trainer:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        options: Mapping[str, Any],
        pretrained: Pretrained | None = None,
        create_worker: Callable[[Network, Arrays, np.ndarray], Worker] = Worker,
    ) -> None:
        """`options` holds only the `TrainSettings` that the user gave; `pretrained` their backbone, if at hand."""
        join_ranks()
        store = self.store = Store(folder)
        self._known: dict[str, Photos] = {}
        self._base: Manifest | None = store.manifest() if store.exists() else None
        self._weights: Arrays = {}
        if self._base:
            self.network = self._base.network
            self.settings = resolve_settings({"method": self._base.method, "tuning": self.network.tuning, **options})
            _check_fixed_options(self._base, options, pretrained)
            weights = pretrained.weights if pretrained else store.get(self.network.backbone.weights)
            self.norms = store.get(self.network.backbone.norms)["norms"]
        else:
            self.settings = resolve_settings(options)
            store.check_vacant()
            pretrained = pretrained or load_pretrained(self.settings.backbone)
            self.network, self.norms = pretrained.network(self.settings), pretrained.norms
            weights = self._weights = pretrained.weights
        self.worker = create_worker(self.network, weights, self.norms)

    def create(self) -> None:
        """Start a model with no classes, unless another process just has."""
        with self.store.locked():
            if not self.store.exists():
                self._commit(self._first_draft(None), None, "create")

    def learn(self, dataset: Dataset, source: str | None = None) -> bool:
        """Returns whether there was anything new."""
        classes = scan(dataset, self.worker)
        known: dict[str, Images] = {}
        if self._base:
            draft = self._draft()
            for name in [name for name in classes if draft.find(name)]:
                held = draft.ids(name)
                known[name] = {id_: image for id_, image in classes.pop(name).items() if id_ not in held}
        known = {name: images for name, images in known.items() if images}
        tasks = self._plan(list(classes))
        if not known and not tasks:
            log.info("%s already holds all of these images", self.store.folder)
            return False
        work = sum(map(len, known.values())) + sum(
            len(classes[name]) * (2 + STEP_COST * self.settings.epochs if self._tunes(task, number) else 1)
            for number, task in enumerate(tasks)
            for name in task
        )
        with progress("training", work) as advance:
            if known:
                self._extend(known, source, advance)
            for number, task in enumerate(tasks):
                self._learn_task({name: classes[name] for name in task}, tasks[number + 1 :], source, advance)
                which = f"task {number + 1} of {len(tasks)}" if len(tasks) > 1 else "the task"
                log.info("%s is saved: %d classes", which, len(task))
        return True

    def _plan(self, names: list[str]) -> Sequence[tuple[str, ...]]:
        if self._base and {name for task in self._base.pending for name in task} == set(names):
            return self._base.pending
        usual = math.ceil(len(names) / CLASSES_PER_TASK - 0.4) or 1
        count = min(len(names), self.settings.tasks or (usual if self.settings.epochs else min(usual, MOST_SAVES)))
        return [
            tuple(names[index] for index in task) for task in np.array_split(range(len(names)), count or 1) if count
        ]

    def _tunes(self, task: Sequence[str], ahead: int = 0) -> bool:
        """Whether a task gets an adapter, with that many tasks still ahead of it."""
        if self.settings.epochs == 0:
            return False
        if self.settings.first_adapter and not self._base and ahead == 0:
            return True
        # The cascade's adapters only choose among their own classes.
        return self.settings.method == "dpta" or (self.settings.method == "cascade" and len(task) > 1)

    def _learn_task(
        self, classes: dict[str, Images], pending: Sequence[tuple[str, ...]], source: str | None, advance: Advance
    ) -> None:
        adapter = None
        if self._tunes(list(classes)):
            paths = [path for images in classes.values() for path, _ in images.values()]
            labels = [label for label, images in enumerate(classes.values()) for _ in images]
            seed = zlib.crc32("\n".join(classes).encode(), self.settings.seed)  # the same after a resume
            adapter = self.worker.train(paths, labels, self.settings, seed, lambda images: advance(STEP_COST * images))
        first = self._first_adapter() if self._base or not self.settings.first_adapter else adapter
        own = adapter if self.settings.method in ("cascade", "dpta") else None
        photos = self._embed(classes, first, own, advance)
        with self.store.locked():
            draft = self._draft() if self._base else self._first_draft(first)
            digest = None if own is None else draft.stage({"adapter": own})
            for name in classes:
                draft.add(name, photos[name], digest)
            draft.update(pending=tuple(pending))
            self._commit(draft, source, f"train {len(classes)} new classes")

    def _extend(self, classes: dict[str, Images], source: str | None, advance: Advance) -> None:
        draft, first, photos = self._draft(), self._first_adapter(), {}
        for name, images in classes.items():
            digest = draft.entry(name).adapter
            own = draft.read(digest)["adapter"] if digest else None
            photos[name] = self._embed({name: images}, first, own, advance)[name], digest
        with self.store.locked():
            draft = self._draft()
            for name in classes:
                draft.add(name, *photos[name])
            self._commit(draft, source, f"train on more images of {len(classes)} classes")
        log.info("added %d images to %d known classes", sum(map(len, classes.values())), len(classes))

    def _embed(
        self, classes: dict[str, Images], first: np.ndarray | None, own: np.ndarray | None, advance: Advance
    ) -> dict[str, Photos]:
        paths = [path for images in classes.values() for path, _ in images.values()]
        passes = [self.worker.embed(paths, first, advance)]
        if own is not None:
            passes.append(passes[0] if own is first else self.worker.embed(paths, own, advance))
        bounds = pairwise(accumulate(map(len, classes.values()), initial=0))
        return {
            name: Photos.of(
                list(images), [look for _, look in images.values()], *(embeddings[start:end] for embeddings in passes)
            )
            for (name, images), (start, end) in zip(classes.items(), bounds, strict=True)
        }

    def _first_adapter(self) -> np.ndarray | None:
        return self.store.get(self._base.first_adapter)["adapter"] if self._base and self._base.first_adapter else None

    def _draft(self) -> Draft:
        manifest = self.store.manifest()
        if self._base and manifest.embedding_key != self._base.embedding_key:
            raise EdgeCilError(f"{self.store.folder} was replaced by another model during training")
        return Draft(self.store, manifest, self._known)

    def _first_draft(self, first: np.ndarray | None) -> Draft:
        if self.store.exists():
            raise EdgeCilError(f"another process created {self.store.folder} meanwhile; train again to add to it")
        [background] = self.worker.embed_here([empty_pictures(self.network.preprocessing.size)], first, lambda _: None)
        manifest = Manifest(
            network=self.network, method=self.settings.method, background=Store.name_of({"embeddings": background})
        )
        draft = Draft(self.store, manifest, self._known)
        for arrays in (self._weights, {"norms": self.norms}, {"embeddings": background}):
            draft.stage(arrays)
        draft.update(first_adapter=None if first is None else draft.stage({"adapter": first}))
        return draft

    def _commit(self, draft: Draft, source: str | None, change: str) -> None:
        if source and source not in draft.manifest.sources:
            draft.update(sources=(*draft.manifest.sources, source))
        self._base, self._weights = draft.commit(change), {}


def scan(dataset: Dataset, worker: Worker) -> dict[str, Images]:
    """Decode every image once before any work is spent, to name all that cannot be read and to drop copies."""
    entries = [(name, path) for name, paths in dataset.items() for path in paths]
    classes: dict[str, Images] = {name: {} for name in dataset}
    errors = []
    with progress("reading", len(entries)) as advance:
        identities = worker.identify([path for _, path in entries], advance)
    for (name, path), identity in zip(entries, identities, strict=True):
        if isinstance(identity, EdgeCilError):
            errors.append(str(identity))
        else:
            id_, look = identity
            classes[name].setdefault(id_, (path, look))
    if errors:
        raise EdgeCilError("\n".join(errors))
    return classes


def _check_fixed_options(manifest: Manifest, options: Mapping[str, Any], pretrained: Pretrained | None) -> None:
    network = manifest.network
    fixed: dict[str, Any] = {
        "method": manifest.method,
        "backbone": network.backbone.name,
        "rank": network.rank,
        "blocks": network.blocks,
        "tuning": network.tuning,
        "preprocessing": "papers" if network.preprocessing.crop else "whole",
    }
    if options.get("epochs", TrainSettings.epochs):  # with none, asking for a first adapter makes none
        fixed["first_adapter"] = manifest.first_adapter is not None
    given = {name: value if options.get(name) is None else options[name] for name, value in fixed.items()}
    given["blocks"] = min(given["blocks"], network.backbone.depth)
    if given["backbone"] != fixed["backbone"]:  # it may be spelt another way, or lie in a folder: its weights decide
        other = (pretrained or load_pretrained(given["backbone"])).backbone
        if (other.weights, other.norms) == (network.backbone.weights, network.backbone.norms):
            del fixed["backbone"]
    for name, value in fixed.items():
        if given[name] != value:
            raise EdgeCilError(f"this model's {name} is {value} and cannot become {given[name]}; train a new model")
