"""`train`: split a data set into tasks, and commit each task as it finishes."""

import logging
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from edge_cil.console import progress
from edge_cil.data.dataset import Dataset
from edge_cil.training.adapting import STEP_COST, Learned, adapt_if_it_helps, confused_groups, train_on
from edge_cil.training.backbone import Pretrained, load_pretrained
from edge_cil.training.settings import CLASSES_PER_TASK, TrainSettings, resolve_settings
from edge_cil.training.worker import Advance, Identity, Worker, join_ranks
from edge_cil_runtime.classify.classifier import LOSS_RATIO
from edge_cil_runtime.classify.fitting import fit_head
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Manifest, Network
from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.model.photos import Photos, format_1_photo_id
from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.probes import empty_pictures
from edge_cil_runtime.teach.contents import Cache
from edge_cil_runtime.teach.corrections import admit
from edge_cil_runtime.teach.draft import Draft, check_reject_rate, forget_unused
from edge_cil_runtime.teach.intake import jpeg_of_file

log = logging.getLogger("edge_cil")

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

    def learn_adapters(self) -> bool:
        """Train adapters from the kept photos, for the classes that are confused. Return whether any was added."""
        groups, added = self._confused_classes(), 0
        work = sum(len(ids) for group in groups for ids in group.values()) * (2 + STEP_COST * self.settings.epochs)
        with progress("training", work) as advance:
            for group in groups:
                paths = [self.store.kept.path(id_) for ids in group.values() for id_ in ids]
                learned = adapt_if_it_helps(
                    self.worker, paths, _labels(group), self._first_adapter(), self.settings, self._seed(group), advance
                )
                if learned.adapter and learned.adapter[LOSS_RATIO] < 1:
                    self._give_adapter(group, learned)
                    added += 1
                    log.info("an adapter is saved for %s", name_some(list(group)))
        if not added:
            log.info("no adapter would help %s, so it stays as it is", self.store.folder)
        return added > 0

    def _confused_classes(self) -> list[dict[str, list[str]]]:
        """Return groups of classes that no adapter helps yet, with the ids of their kept photos."""
        draft = self._draft()
        manifest, entries, kept = draft.manifest, draft.entries(), draft.kept_ids()
        if not self.network.blocks:
            raise EdgeCilError(
                f"{self.network.backbone.limitation}; to compare some, run: {self.store.command('backbones')}"
            )
        if manifest.method != "cascade":
            raise EdgeCilError(
                f"only the cascade can train adapters later, and this model's method is {manifest.method}"
            )
        if not kept:
            command = self.store.command("train", "DATA", "--keep-photos")
            raise EdgeCilError(f"{self.store.folder} keeps no photos to train on; to give it some, run: {command}")
        ids = [[id_ for id_ in draft.photos(one).ids if id_ in kept and self.store.kept.read(id_)] for one in entries]
        helped = {task.adapter for task in manifest.tasks if task.helps}
        eligible = np.array([len(own) > 1 and one.adapter not in helped for one, own in zip(entries, ids, strict=True)])
        if eligible.sum() < 2 or not self.settings.epochs:
            return []
        groups = confused_groups(fit_head([draft.photos(one).raw for one in entries], whiten=True), eligible)
        return [{entries[label].name: ids[label] for label in group} for group in groups]

    def _give_adapter(self, group: Mapping[str, Sequence[str]], learned: Learned) -> None:
        assert learned.adapter is not None and learned.adapted is not None
        adapted = dict(zip(chain(*group.values()), learned.adapted, strict=True))
        absent = np.full_like(learned.adapted[0], np.nan)
        with self.store.locked():
            draft = self._draft()
            digest = draft.stage(learned.adapter)
            for entry in filter(None, map(draft.find, group)):  # someone may have changed the classes meanwhile
                photos = draft.photos(entry)
                rows = np.stack([adapted.get(id_, absent) for id_ in photos.ids])
                draft.set_adapter(entry.name, replace(photos, adapted=rows), digest)
            self._commit(draft, None, f"train an adapter for {len(group)} classes")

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
        paths, labels = _paths(classes), _labels(classes)
        first, own, tunes = self._first_adapter(), None, self._tunes(list(classes))
        gives_first = self.settings.first_adapter and not self._base
        if tunes and self.settings.method == "cascade" and not gives_first:
            learned = adapt_if_it_helps(self.worker, paths, labels, first, self.settings, self._seed(classes), advance)
        else:
            if tunes:
                adapter = train_on(self.worker, paths, labels, self.settings, self._seed(classes), advance)
                first = adapter if gives_first else first
                own = adapter if self.settings.method in ("cascade", "dpta") else None
            learned = self._embed(paths, first, own, advance)
        photos = _by_class(classes, learned)
        with self.store.locked():
            draft = self._draft() if self._base else self._first_draft(first)
            digest = draft.stage(learned.adapter) if learned.adapter else None
            for name in classes:
                self._add(draft, name, classes[name], photos[name], digest)
            draft.update(pending=tuple(pending))
            self._commit(draft, source, f"train {len(classes)} new classes")

    def _extend(self, classes: dict[str, Images], source: str | None, advance: Advance) -> None:
        draft, first, photos = self._draft(), self._first_adapter(), {}
        for name, images in classes.items():
            digest = draft.entry(name).adapter
            own = draft.read(digest)["adapter"] if digest else None
            learned = self._embed(_paths({name: images}), first, own, advance)
            photos[name] = _by_class({name: images}, learned)[name], digest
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
        self, paths: Sequence[Path], first: np.ndarray | None, own: np.ndarray | None, advance: Advance
    ) -> Learned:
        embedded = self.worker.embed(paths, first, advance)
        if own is None:
            return Learned(embedded)
        return Learned(embedded, {"adapter": own}, embedded if own is first else self.worker.embed(paths, own, advance))

    def _seed(self, names: Iterable[str]) -> int:
        """It is the same after a resume."""
        return zlib.crc32("\n".join(names).encode(), self.settings.seed)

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


def _paths(classes: Mapping[str, Images]) -> list[Path]:
    return [example.path for images in classes.values() for example in images.values()]


def _labels(classes: Mapping[str, Sized]) -> np.ndarray:
    return np.repeat(np.arange(len(classes)), list(map(len, classes.values())))


def _by_class(classes: Mapping[str, Images], learned: Learned) -> dict[str, Photos]:
    labels, passes = _labels(classes), [one for one in (learned.first, learned.adapted) if one is not None]
    return {
        name: Photos.of(list(images), [one.look for one in images.values()], *(one[labels == label] for one in passes))
        for label, (name, images) in enumerate(classes.items())
    }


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
