"""`train`: split a data set into tasks, and commit each task as it finishes."""

import logging
import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edge_cil.console import progress
from edge_cil.data.dataset import Dataset
from edge_cil.training.backbone import Pretrained, load_pretrained
from edge_cil.training.settings import CLASSES_PER_TASK, TrainSettings, resolve_settings
from edge_cil.training.worker import Advance, Identity, Worker, join_ranks
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Manifest, Network
from edge_cil_runtime.model.photos import Photos, format_1_photo_id
from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.probes import empty_pictures
from edge_cil_runtime.teach.corrections import admit
from edge_cil_runtime.teach.draft import Cache, Draft, check_reject_rate, forget_unused
from edge_cil_runtime.teach.intake import jpeg_of_file

log = logging.getLogger("edge_cil")

STEP_COST = 2.2  # the cost of training on an image, in forward passes; it estimates the time left
MOST_SAVES = 10  # with no adapters, a task is only a point to resume from, and each save refits all classes


@dataclass(frozen=True)
class Example:
    path: Path
    look: np.ndarray


Images = dict[str, Example]  # by photo id


class Trainer:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        options: Mapping[str, Any],
        pretrained: Pretrained | None = None,
        create_worker: Callable[[Network, Arrays, np.ndarray], Worker] = Worker,
        keep_photos: bool | None = None,
        reject_rate: float | None = None,
    ) -> None:
        """`options` holds only the `TrainSettings` that the user gave. `pretrained` is their backbone, if loaded."""
        join_ranks()
        check_reject_rate(reject_rate)
        store = self.store = Store(folder)
        self._keep_photos, self._reject_rate, self._restore = keep_photos, reject_rate, False
        self._cache: Cache = {}
        self._base: Manifest | None = store.manifest() if store.exists() else None
        self._weights: Arrays = {}
        if self._base:
            self.network = self._base.network
            self.settings = resolve_settings({"method": self._base.method, "tuning": self.network.tuning, **options})
            _check_fixed_options(store, self._base, options, pretrained)
            weights = pretrained.weights if pretrained else store.get(self.network.backbone.weights)
            self.norms = store.get(self.network.backbone.norms)["norms"]
        else:
            self.settings = resolve_settings(options)
            store.check_vacant()
            pretrained = pretrained or load_pretrained(*self.settings.pretrained)
            self.network, self.norms = pretrained.network(self.settings), pretrained.norms
            weights = self._weights = pretrained.weights
        self.worker = create_worker(self.network, weights, self.norms)

    def create(self) -> None:
        """Create a model with no classes, unless another process has just created one."""
        with self.store.locked():
            if not self.store.exists():
                self._commit(self._first_draft(None), None, "create")

    def learn(self, dataset: Dataset, source: str | None = None, restore: bool = False) -> bool:
        """Learn the images that are new, and return whether there were any. `restore` overrides corrections."""
        self._restore = restore
        scanned = scan(dataset, self.worker)
        if self._base:
            classes, known = self._sort_out(scanned, source)
        else:
            classes, known = {name: _by_id(images, lambda _, one: one.id) for name, images in scanned.items()}, {}
        tasks = self._plan(list(classes))
        if not known and not tasks:
            log.info("%s has nothing new to learn from these images", self.store.folder)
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

    def _sort_out(
        self, scanned: Mapping[str, Mapping[Path, Identity]], source: str | None
    ) -> tuple[dict[str, Images], dict[str, Images]]:
        """Return the images to learn for new classes and for known ones. Those already learned are only kept."""
        draft, admitted = self._draft(), dict[str, Images]()
        old_preprocessing = draft.manifest.format_1_preprocessing

        def id_of(path: Path, identity: Identity) -> str:
            if old_preprocessing and old_preprocessing != self.network.preprocessing:
                return draft.log.id_in_use(identity.id, format_1_photo_id(load_pixels(path, old_preprocessing)))
            return draft.log.id_in_use(identity.id, identity.format_1_id)

        for name, identities in scanned.items():
            images = _by_id(identities, id_of)
            admission = admit(draft.log, name, images, restore=self._restore)
            admission.explain()
            admitted.setdefault(admission.name, {}).update(
                {id_: images[id_] for id_ in images if id_ in admission.photos}
            )
        new_classes, known_classes = dict[str, Images](), dict[str, Images]()
        with self.store.locked():
            draft = self._draft()
            for name, images in admitted.items():
                held = draft.ids(name)
                self._keep(draft, {id_: images[id_] for id_ in held & images.keys()})
                if new := {id_: example for id_, example in images.items() if id_ not in held}:
                    (known_classes if held else new_classes)[name] = new
            if draft.has_changes:
                self._commit(draft, source, "update the settings and the kept photos")
        return new_classes, known_classes

    def _plan(self, names: list[str]) -> Sequence[tuple[str, ...]]:
        if self._base and {name for task in self._base.pending for name in task} == set(names):
            return self._base.pending
        usual = math.ceil(len(names) / CLASSES_PER_TASK - 0.4) or 1
        count = min(len(names), self.settings.tasks or (usual if self.settings.epochs else min(usual, MOST_SAVES)))
        return [
            tuple(names[index] for index in task) for task in np.array_split(range(len(names)), count or 1) if count
        ]

    def _tunes(self, task: Sequence[str], ahead: int = 0) -> bool:
        """Return whether a task gets an adapter. `ahead` is the number of tasks to be learned before it."""
        if self.settings.epochs == 0 or not self.network.blocks:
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
            paths = [example.path for images in classes.values() for example in images.values()]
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
                self._add(draft, name, classes[name], photos[name], digest)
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
            for name, (embedded, digest) in photos.items():
                self._add(draft, name, classes[name], embedded, digest if draft.find(name) else None)
            self._commit(draft, source, f"train on more images of {len(classes)} classes")
        log.info("added %d images to %d known classes", sum(map(len, classes.values())), len(classes))

    def _add(self, draft: Draft, name: str, images: Images, photos: Photos, adapter: str | None) -> None:
        admission = admit(draft.log, name, images, restore=self._restore)  # someone may have corrected it meanwhile
        sources = {id_: as_text(example.path.name) for id_, example in images.items()}
        draft.add(admission.name, photos.select(admission.photos), adapter, sources, imported=not self._restore)
        self._keep(draft, images)

    def _keep(self, draft: Draft, images: Images) -> None:
        draft.keep(filter(draft.lacks, images), lambda id_: jpeg_of_file(images[id_].path, self.network.preprocessing))

    def _embed(
        self, classes: dict[str, Images], first: np.ndarray | None, own: np.ndarray | None, advance: Advance
    ) -> dict[str, Photos]:
        paths = [example.path for images in classes.values() for example in images.values()]
        passes = [self.worker.embed(paths, first, advance)]
        if own is not None:
            passes.append(passes[0] if own is first else self.worker.embed(paths, own, advance))
        bounds = pairwise(accumulate(map(len, classes.values()), initial=0))
        return {
            name: Photos.of(
                list(images), [one.look for one in images.values()], *(embeddings[start:end] for embeddings in passes)
            )
            for (name, images), (start, end) in zip(classes.items(), bounds, strict=True)
        }

    def _first_adapter(self) -> np.ndarray | None:
        return self.store.get(self._base.first_adapter)["adapter"] if self._base and self._base.first_adapter else None

    def _draft(self) -> Draft:
        manifest = self.store.manifest()
        if self._base and manifest.embedding_key != self._base.embedding_key:
            raise EdgeCilError(f"{self.store.folder} was replaced by another model during training")
        draft = Draft(self.store, manifest, self._cache)
        draft.configure(self._keep_photos, self._reject_rate)
        return draft

    def _first_draft(self, first: np.ndarray | None) -> Draft:
        if self.store.exists():
            raise EdgeCilError(f"another process created {self.store.folder} meanwhile; train again to add to it")
        [background] = self.worker.embed_here([empty_pictures(self.network.preprocessing.size)], first, lambda _: None)
        manifest = Manifest(
            network=self.network, method=self.settings.method, background=Store.name_of({"embeddings": background})
        )
        draft = Draft(self.store, manifest, self._cache)
        draft.configure(self._keep_photos is not False, self._reject_rate)
        for arrays in (self._weights, {"norms": self.norms}, {"embeddings": background}):
            draft.stage(arrays)
        draft.update(first_adapter=None if first is None else draft.stage({"adapter": first}))
        return draft

    def _commit(self, draft: Draft, source: str | None, change: str) -> None:
        if source and source not in draft.manifest.sources:
            draft.update(sources=(*draft.manifest.sources, source))
        self._base, self._weights = draft.commit(change), {}
        forget_unused(self._cache, self._base)


def scan(dataset: Dataset, worker: Worker) -> dict[str, dict[Path, Identity]]:
    """Decode every image before training starts, so that all unreadable ones are reported together."""
    entries = [(name, path) for name, paths in dataset.items() for path in paths]
    classes: dict[str, dict[Path, Identity]] = {name: {} for name in dataset}
    errors = []
    with progress("reading", len(entries)) as advance:
        identities = worker.identify([path for _, path in entries], advance)
    for (name, path), identity in zip(entries, identities, strict=True):
        if isinstance(identity, EdgeCilError):
            errors.append(str(identity))
        else:
            classes[name][path] = identity
    if errors:
        raise EdgeCilError("\n".join(errors))
    return classes


def _by_id(identities: Mapping[Path, Identity], id_of: Callable[[Path, Identity], str]) -> Images:
    """Of several copies of a photo, the first is used."""
    images: Images = {}
    for path, identity in identities.items():
        images.setdefault(id_of(path, identity), Example(path, identity.look))
    return images


def _check_fixed_options(
    store: Store, manifest: Manifest, options: Mapping[str, Any], pretrained: Pretrained | None
) -> None:
    network = manifest.network
    fixed: dict[str, Any] = {
        "method": manifest.method,
        "backbone": network.backbone.name,
        "size": network.preprocessing.size,
        "depth": network.backbone.depth,
        "patch_blocks": ",".join(map(str, network.patch_depths)),
        "rank": network.rank,
        "blocks": network.blocks,
        "tuning": network.tuning,
        "preprocessing": "papers" if network.preprocessing.crop else "whole",
    }
    if options.get("epochs", TrainSettings.epochs):  # with no epochs, no first adapter is trained anyway
        fixed["first_adapter"] = manifest.first_adapter is not None
    given = {name: value if options.get(name) is None else options[name] for name, value in fixed.items()}
    for name in ("blocks", "depth"):
        given[name] = min(given[name], network.backbone.depth) if fixed[name] else 0
    if given["backbone"] != fixed["backbone"]:  # one backbone has several names, so compare the weights
        other = (pretrained or load_pretrained(given["backbone"], network.preprocessing.size)).backbone
        if (other.weights, other.norms) == (network.backbone.weights, network.backbone.norms):
            del fixed["backbone"]
    for name, value in fixed.items():
        if given[name] != value:
            command = store.command("rebuild", "--backbone", given[name])
            remedy = f"to move it to that one, run: {command}" if name == "backbone" else "train a new model"
            raise EdgeCilError(f"this model's {name} is {value} and cannot become {given[name]}; {remedy}")
