"""What one revision of a model holds: its change log, its classes, and their photos and features."""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.files import Damaged
from edge_cil_runtime.model.manifest import FORMAT, ClassEntry, Manifest, digest_of
from edge_cil_runtime.model.names import clean_name, name_key, no_such_class
from edge_cil_runtime.model.photos import NO_PHOTOS, Photos, as_keys
from edge_cil_runtime.model.records import photo_hash, shard_of
from edge_cil_runtime.model.store import Arrays, Store

log = logging.getLogger("edge_cil")

ReadJpeg = Callable[[str], bytes | None]  # by photo id
Cache = dict[str, Any]  # parsed files by digest, which saves reading them again for the next transaction


class Contents:
    """Reads files only when they are needed. Its answers include the edits that `Draft` has not committed yet."""

    def __init__(self, store: Store, manifest: Manifest, cache: Cache | None = None) -> None:
        self.store, self.manifest, self._base = store, manifest, manifest
        self._cache = {} if cache is None else cache
        self._staged: dict[str, Arrays] = {}
        self._jpegs: dict[str, ReadJpeg] = {}
        self._adopted_shards: set[str] = set()
        self._start_from(manifest)

    @cached_property
    def log(self) -> ChangeLog:
        """The change log. Records that format 1 lacks, or that a damaged file held, are derived from the classes."""
        shards = []
        for name, digest in self._base.log.items():
            try:
                shards.append(self._cache.get(digest) or self.store.get_shard(name, digest))
                self._cache[digest] = shards[-1]
            except Damaged as damage:
                log.warning("%s; its classes and photos are intact, but sync may bring back a removed photo", damage)
                self._adopted_shards.add(name)
        changes = ChangeLog(shards, self.store.device)
        incomplete = self._base.format == 1 or self._adopted_shards
        for entry in (*(self._base.classes if incomplete else ()), *self._base.damaged):
            changes.adopt(entry.id, entry.name, (self._readable(entry) or NO_PHOTOS).ids)
        self._adopted_shards |= changes.changed_shards
        changes.changed_shards.clear()
        changes.take_touched()
        return changes

    @property
    def has_changes(self) -> bool:
        settings = [(one.keep_photos, one.reject_rate, one.patches) for one in (self.manifest, self._base)]
        return bool(self.log.changed_shards or self._jpegs or self.has_new_classes or settings[0] != settings[1])

    @property
    def has_new_classes(self) -> bool:
        return set(self._entries.values()) != {*self._base.classes, *self._base.damaged}

    @property
    def background(self) -> np.ndarray:
        return self.read(self.manifest.background)["embeddings"]

    def entries(self) -> tuple[ClassEntry, ...]:
        return tuple(self._entries[key] for key in sorted(self._entries))

    def find(self, name: str) -> ClassEntry | None:
        return self._entries.get(name_key(name))

    def entry(self, name: str) -> ClassEntry:
        if entry := self.find(name):
            return entry
        raise no_such_class(name, (entry.name for entry in self._entries.values()))

    def name_of(self, name: str) -> str:
        """Return a class's own spelling. The class may be only in the log, if none of its photos has an embedding."""
        return (self.find(name) or self.log.find(clean_name(name)) or self.entry(name)).name

    def logged_ids(self, name: str) -> set[str]:
        """Return a class's photos, including those that have no embedding."""
        logged = self.log.find(self.name_of(name))
        return set(logged.photos) if logged else set()

    def photos(self, entry: ClassEntry) -> Photos:
        if (photos := self._cache.get(entry.photos)) is None:
            photos = self._cache[entry.photos] = Photos.from_arrays(self.read(entry.photos))
        return photos

    def ids(self, name: str) -> set[str]:
        entry = self.find(name)
        return set(self.photos(entry).ids) if entry else set()

    def embedded_ids(self) -> set[str]:
        """Return the photos that have embeddings. The log may also name some that arrived without any."""
        return {id_ for entry in self._entries.values() for id_ in self.photos(entry).ids}

    def missing_patches(self) -> set[str]:
        return self.log.patch_ids().difference(self.manifest.patches)

    def incomplete_ids(self) -> set[str]:
        """Return the photos that lack their embedding or their patch features."""
        return self.log.records().class_photo_ids() - self.embedded_ids() | self.missing_patches()

    def patches(self, ids: Iterable[str]) -> dict[str, Arrays]:
        """Return these photos' stored patch features, by id. Photos that have none are left out."""
        return {id_: self.read(self.manifest.patches[id_]) for id_ in ids if id_ in self.manifest.patches}

    def kept_ids(self) -> set[str]:
        return self.log.photo_ids() & (self.store.kept.ids() | self._jpegs.keys())

    def jpeg(self, photo: str) -> bytes | None:
        """Return a photo that is kept, or that the commit will keep."""
        return self._jpegs[photo](photo) if photo in self._jpegs else self.store.kept.read(photo)

    def holds(self, photo: str) -> bool:
        """Return whether any class has this photo. It reads one file of the log, and not all of them."""
        shard = shard_of(photo_hash(photo))
        with suppress(Damaged):
            if digest := self._base.log.get(shard):
                return photo in (self._cache.get(digest) or self.store.get_shard(shard, digest)).photo_ids()
        return False

    def lacks(self, photo: str) -> bool:
        """Return whether the model would keep this photo, and has no intact file for it."""
        return self.manifest.keep_photos and not self.store.kept.read(photo)

    def embeddings(self, ids: Collection[str]) -> Photos:
        """Return the stored first-pass features of these photos, from whichever classes hold them."""
        wanted_ids, wanted = set(ids), set(as_keys(ids).tolist())
        classes = (self.photos(entry) for entry in (self.entries() if wanted else ()))
        holders = [photos for photos in classes if not wanted.isdisjoint(photos.keys.tolist())]
        return Photos.join([photos.select(wanted_ids.intersection(photos.ids)) for photos in holders]).without_adapter()

    def shard_digests(self) -> dict[str, str]:
        unsaved = self.log.shards(self.log.changed_shards | self._adopted_shards)
        return self._base.log | {name: digest_of(records.to_json()) for name, records in unsaved.items()}

    def read(self, digest: str) -> Arrays:
        return self._staged.get(digest) or self.store.get(digest)

    def can_read(self, digest: str) -> bool:
        with suppress(EdgeCilError):
            return bool(self.read(digest))
        return False

    def update(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def _start_from(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._entries = {entry.name.casefold(): entry for entry in (*manifest.classes, *manifest.damaged)}
        self._needs_fit = manifest.format == 1  # its heads lack what today's scoring needs
        if manifest.format == 1:
            self.update(format=FORMAT, format_1_preprocessing=manifest.network.preprocessing)

    def _readable(self, entry: ClassEntry) -> Photos | None:
        with suppress(EdgeCilError):
            return self.photos(entry)
        return None
