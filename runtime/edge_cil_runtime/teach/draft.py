"""A revision in the making. Nothing reaches the disk before `commit`."""

from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from edge_cil_runtime.classify.classifier import pack_head
from edge_cil_runtime.classify.fitting import Fit, fit_head
from edge_cil_runtime.classify.looks import fit_looks
from edge_cil_runtime.classify.ranpac import fit_ranpac_head
from edge_cil_runtime.classify.unknowns import fit_unknowns
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_CLASSES
from edge_cil_runtime.model.manifest import ClassEntry, Manifest, Task, digest_of
from edge_cil_runtime.model.names import clean_name, name_key, no_such_class
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Arrays, Store

_thread_pools = cache(ThreadpoolController)


def adapter_helps(mistakes: int, without_it: int) -> bool:
    """A task's photos flatter the adapter that was trained on them, so it must win by two standard deviations."""
    return without_it - mistakes > 2 * (without_it + mistakes) ** 0.5


class Draft:
    def __init__(self, store: Store, manifest: Manifest, known: dict[str, Photos] | None = None) -> None:
        """`known` holds photos by digest from one draft to the next, which saves reading them again."""
        self.store, self.manifest = store, manifest
        self.fit: Fit | None = None
        self._known = {} if known is None else known
        self._classes = {entry.name.casefold(): entry for entry in manifest.classes}
        self._staged: dict[str, Arrays] = {}

    def find(self, name: str) -> ClassEntry | None:
        return self._classes.get(name_key(name))

    def entry(self, name: str) -> ClassEntry:
        if entry := self.find(name):
            return entry
        raise no_such_class(name, (entry.name for entry in self._classes.values()))

    def photos(self, entry: ClassEntry) -> Photos:
        if entry.photos not in self._known:
            self._known[entry.photos] = Photos.from_arrays(self.read(entry.photos))
        return self._known[entry.photos]

    def ids(self, name: str) -> set[str]:
        entry = self.find(name)
        return set(self.photos(entry).ids) if entry else set()

    def read(self, digest: str) -> Arrays:
        return self._staged.get(digest) or self.store.get(digest)

    def stage(self, arrays: Arrays) -> str:
        digest = self.store.name_of(arrays)
        self._staged[digest] = arrays
        return digest

    def update(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def add(self, name: str, photos: Photos, adapter: str | None = None) -> None:
        """Add photos to a class, new or not. `adapter` is the one that made their adapted embeddings."""
        if entry := self.find(name):
            photos = photos if adapter == entry.adapter else photos.without_adapter()
            self.replace(entry.name, self.photos(entry) + photos, entry.adapter)
        elif len(self._classes) >= MAX_CLASSES:
            raise EdgeCilError(f"a model holds at most {MAX_CLASSES:,} classes")
        else:
            self.replace(clean_name(name), photos, adapter)

    def replace(self, name: str, photos: Photos, adapter: str | None) -> None:
        if not len(photos):
            return self.remove(name)
        digest, adapter = self.stage(photos.to_arrays()), adapter if photos.has_adapted.any() else None
        self._classes[name_key(name)] = ClassEntry(name=name, photos=digest, images=len(photos), adapter=adapter)

    def remove(self, name: str) -> None:
        del self._classes[name_key(self.entry(name).name)]

    def refit(self) -> Manifest:
        """Fit the heads, the unknown limits and the calibration to the classes as they now stand."""
        classes = tuple(self._classes[key] for key in sorted(self._classes))
        # On one thread the result is the same in every process, and a running camera keeps the other cores.
        # RanPAC's solves are too large for that.
        with _thread_pools().limit(limits=None if self.manifest.method == "ranpac" else 1, user_api="blas"):
            self.update(head=self._fit_first_pass(classes), classes=classes, tasks=self._fit_tasks(classes))
        return self.manifest

    def commit(self, change: str) -> Manifest:
        """Call with the store locked since the manifest was read."""
        if self.fit is None:
            self.refit()
        named = self.manifest.blobs()
        for digest in named & self._staged.keys():
            self.store.put(self._staged[digest])
        for digest in self._known.keys() - named:
            del self._known[digest]
        return self.store.commit(self.manifest, change)

    def _fit_first_pass(self, classes: tuple[ClassEntry, ...]) -> str | None:
        if not classes:
            return None
        method, raw = self.manifest.method, [self.photos(entry).raw for entry in classes]
        self.fit = fit_ranpac_head(raw) if method == "ranpac" else fit_head(raw, method == "cascade")
        background = self.read(self.manifest.background)["embeddings"]
        unknowns = fit_unknowns(self.fit, background)
        looks = fit_looks(np.concatenate([self.photos(entry).looks for entry in classes]), self.fit.labels)
        return self.stage(pack_head(self.fit.head, unknowns=unknowns, looks=looks))

    def _fit_tasks(self, classes: tuple[ClassEntry, ...]) -> tuple[Task, ...]:
        """A task with no class left is dropped, and its adapter with it."""
        before = {task.adapter: task for task in self.manifest.tasks}
        members: dict[str, list[ClassEntry]] = {adapter: [] for adapter in before}
        for entry in classes:
            if entry.adapter:
                members.setdefault(entry.adapter, []).append(entry)
        return tuple(self._fit_task(key, group, before.get(key)) for key, group in members.items() if group)

    def _fit_task(self, adapter: str, members: list[ClassEntry], before: Task | None) -> Task:
        fitted_on = digest_of("".join(entry.photos for entry in members).encode())
        if before and before.fitted_on == fitted_on:
            return before
        photos = [self.photos(entry) for entry in members]
        whiten = self.manifest.method == "cascade"
        adapted = fit_head([one.adapted[one.has_adapted] for one in photos], whiten, first_pass=False)
        raw = fit_head([one.raw[one.has_adapted] for one in photos], whiten, first_pass=False)
        helps = adapter_helps(adapted.mistakes(), raw.mistakes())
        return Task(adapter=adapter, head=self.stage(adapted.head.to_arrays()), fitted_on=fitted_on, helps=helps)
