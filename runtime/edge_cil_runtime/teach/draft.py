"""A transaction on a model. Nothing reaches the disk before `commit`."""

import logging
from collections.abc import Collection, Iterable, Mapping
from numbers import Real

from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.fitting import Fit
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_CLASSES, MAX_KEPT_PHOTOS
from edge_cil_runtime.model.log_index import LoggedClass
from edge_cil_runtime.model.manifest import FORMAT, ClassEntry, Manifest
from edge_cil_runtime.model.names import clean_name
from edge_cil_runtime.model.origins import Mark, Origin
from edge_cil_runtime.model.photos import NO_PHOTOS, Photos
from edge_cil_runtime.model.records import Records
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.teach.contents import Cache, Contents, ReadJpeg
from edge_cil_runtime.teach.heads import fit_heads
from edge_cil_runtime.teach.patch_heads import fit_patch_heads
from edge_cil_runtime.threads import ordered_map

log = logging.getLogger("edge_cil")

MAX_REJECT_RATE = 0.5
MAX_VIEWS = 16  # of one class, in the manifest
WRITERS = 4  # threads that encode and write kept photos


class Draft(Contents):
    """Every edit goes to the change log first. The classes' embeddings then follow the log."""

    fit: Fit | None = None  # of the last `refit`

    def stage(self, arrays: Arrays) -> str:
        digest = self.store.name_of(arrays)
        self._staged[digest] = arrays
        return digest

    def configure(self, keep_photos: bool | None = None, reject_rate: float | None = None) -> None:
        """Change the settings that are given."""
        check_reject_rate(reject_rate)
        if keep_photos not in (True, False, None):
            raise EdgeCilError(f"keep_photos must be True or False, not {keep_photos!r}")
        if keep_photos is not None:
            self.update(keep_photos=bool(keep_photos))
        if reject_rate is not None and reject_rate != self.manifest.reject_rate:
            self.update(reject_rate=float(reject_rate))
            self._needs_fit = True

    def keep(self, ids: Iterable[str], read: ReadJpeg) -> None:
        """Have the commit store these photos, if the model keeps photos. It reads them one by one, to save memory."""
        if self.manifest.keep_photos:
            self._jpegs.update(dict.fromkeys(ids, read))

    def keep_larger(self, jpegs: Mapping[str, bytes]) -> None:
        """Keep these photos, unless the model has a copy that is at least as large."""
        larger = [id_ for id_, jpeg in jpegs.items() if len(jpeg) > len(self.store.kept.read(id_) or b"")]
        self.keep(self.log.photo_ids().intersection(larger), jpegs.get)

    def add(
        self,
        name: str,
        photos: Photos,
        adapter: str | None = None,
        sources: Mapping[str, str] = {},
        imported: bool = False,
        class_id: str | None = None,
        origins: Mapping[str, Origin | None] = {},
    ) -> None:
        """Add photos to a class, and create it if necessary.

        `adapter` is the one that made their adapted embeddings. The last four arguments are for `ChangeLog.add`.
        """
        name, photos = clean_name(name), photos.select(set(photos.ids) - self.ids(name))
        self.log.add(name, {id_: sources.get(id_, "") for id_ in photos.ids}, imported, class_id, origins)
        self._follow_log(photos, adapter, [name])

    def add_patches(self, patches: Mapping[str, Arrays]) -> None:
        """Store patch features by photo id. They are dropped again once the log does not need them."""
        if patches:
            staged = {id_: self.stage(arrays) for id_, arrays in patches.items()}
            self.update(patches=dict(sorted((self.manifest.patches | staged).items())))
            self._needs_fit = True

    def mark(self, name: str, mark: Mark, on: bool | None) -> None:
        """Give a class a mark, or take it off. None leaves it as it is."""
        if on not in (True, False, None):
            raise EdgeCilError(f"{mark} must be True or False, not {on!r}")
        if on is not None:
            self.log.mark(self.name_of(name), mark, bool(on))
            self._follow_log()

    def grade(self, name: str, ids: Collection[str], defective: bool, renew: Collection[str] = ()) -> None:
        """Say whether these photos of an inspected class show defects. See `ChangeLog.grade`."""
        self.log.grade(self.name_of(name), ids, defective, renew)
        self._needs_fit = True

    def replace_embeddings(self, name: str, photos: Photos, adapter: str | None) -> None:
        """Give photos that a class already holds new embeddings."""
        self._follow_log(photos, adapter, [name])

    def set_adapter(self, name: str, photos: Photos, adapter: str) -> None:
        """Give a class another adapter. `photos` are the class's own, with their embeddings through it."""
        if logged := self.log.find(name):
            self._set_entry(logged, photos, adapter)

    def rename(self, name: str, new_name: str) -> None:
        self.log.rename(self.entry(name).name, clean_name(new_name))
        self._follow_log()

    def remove(self, name: str, ids: Collection[str] | None = None, move_to: str | None = None) -> None:
        """Remove a class or some of its photos, or move them to another class."""
        name, move_to = self.name_of(name), move_to and clean_name(move_to)
        if ids is not None:
            self.log.remove(name, set(ids), move_to)
        elif not move_to:
            self.log.forget(name)
        else:
            # The rename makes photos that other devices add meanwhile follow.
            target, logged = self.log.find(move_to), self.log.find(name)
            self.log.rename(name, target.name if target else move_to)
            if target and logged:
                self.log.regroup(logged, target)
        self._follow_log(also=[name])

    def receive(self, records: Records, photos: Photos) -> None:
        """Merge another device's records, with first-pass features for the photos that this model lacks."""
        photos = photos.select(set(photos.ids) - self.embedded_ids())
        self.log.merge(records)
        self._needs_fit |= bool(self.manifest.patches)  # a scene can go without any class changing
        holders = {record.class_id for id_ in photos.ids for record in self.log.records_of(id_).values()}
        self._follow_log(photos, also=filter(None, (self.log.name_of(id_) for id_ in holders if id_)))

    def restore(self, earlier: Manifest) -> None:
        """Return to an earlier revision. Whether the model keeps photos is a choice that undo leaves alone."""
        self.log.restore(Draft(self.store, earlier, self._cache).log)
        self.log.take_touched()
        keep_photos = self.manifest.keep_photos
        self._start_from(earlier)
        self.update(keep_photos=keep_photos)

    def refit(self, set_aside_damaged: bool = False) -> Manifest:
        """Fit the heads, the unknown threshold and the calibration to the classes as they are now."""
        damaged = tuple(entry for entry in self.entries() if set_aside_damaged and self._readable(entry) is None)
        for entry in damaged:
            command = self.store.command("forget", entry.name)
            log.warning("%r is damaged, and is left out of the answers; to remove it, run: %s", entry.name, command)
        classes = tuple(entry for entry in self.entries() if entry not in damaged)
        self.update(classes=classes, damaged=damaged)
        self.fit, head, tasks = fit_heads(
            self.manifest, list(map(self.photos, classes)), self.background, self.stage, self.read
        )
        self.update(head=head, tasks=tasks)
        if self.manifest.patches or self.manifest.fitted:
            self.manifest = fit_patch_heads(self.manifest, self.log, self.stage, self.read)
        self._needs_fit = False
        return self.manifest

    def commit(self, change: str, like: Manifest | None = None) -> Manifest:
        """Write the revision. The store must have been locked since the manifest was read."""
        if self._needs_fit or set(self._entries.values()) != {*self.manifest.classes, *self.manifest.damaged}:
            self.refit()
        for digest in self.manifest.blobs() & self._staged.keys():
            self.store.put(self._staged[digest])
        # The log comes before the photos, so that the next writer finds the photos that a killed one left.
        unsaved = self.log.shards(self.log.changed_shards | self._adopted_shards)
        written = {name: self.store.put_shard(name, records) for name, records in unsaved.items()}
        self._cache.update({written[name]: records for name, records in unsaved.items()})
        self.update(log=dict(sorted((self._base.log | written).items())))
        self._write_photos()
        self._announce_photo_keeping()
        return self.store.commit(self.manifest, change, like)

    def _announce_photo_keeping(self) -> None:
        store, keeps = self.store, self.manifest.keep_photos
        if keeps and not store.exists():
            command = store.command("configure", "--no-keep-photos")
            log.info("%s keeps a small copy of each photo that it learns; to stop that, run: %s", store.folder, command)
        elif self._base.keep_photos and not keeps and store.kept.ids():
            command = store.command("history", "--purge")
            log.warning("no more photos are kept from now on; to delete those kept so far, run: %s", command)

    def _follow_log(self, offered: Photos = NO_PHOTOS, adapter: str | None = None, also: Iterable[str] = ()) -> None:
        """Rebuild each class that the log has changed, from its own embeddings, `offered`, and other classes'."""
        touched = self.log.take_touched() | {name.casefold() for name in also}
        by_id = {entry.id: entry for key in touched if (entry := self._entries.get(key))}
        plans = []
        for logged in filter(None, map(self.log.find, touched)):
            before, new = self._predecessor(logged, by_id), offered.select(logged.photos)
            own_adapter = before.adapter if before else adapter
            parts = [new if adapter == own_adapter else new.without_adapter()]
            if before and len(new) < len(logged.photos):
                parts.append(self.photos(before).select(logged.photos))
            plans.append((logged, Photos.join(parts), own_adapter))
        moved = self.embeddings({id_ for logged, found, _ in plans for id_ in logged.photos.keys() - set(found.ids)})
        for key in touched:
            self._entries.pop(key, None)
        for logged, found, own_adapter in plans:
            self._set_entry(logged, Photos.join([found, moved.select(logged.photos)]), own_adapter)
        if len(self._entries) > MAX_CLASSES:
            raise EdgeCilError(f"a model holds at most {MAX_CLASSES:,} classes")

    def _predecessor(self, logged: LoggedClass, by_id: Mapping[str, ClassEntry]) -> ClassEntry | None:
        """Return the entry that a class had before the change, which may have renamed it."""
        namesake, own = self._entries.get(logged.name.casefold()), [by_id[id_] for id_ in logged.ids if id_ in by_id]
        return own[0] if own and namesake not in own else namesake

    def _set_entry(self, logged: LoggedClass, photos: Photos, adapter: str | None) -> None:
        if len(photos):
            self._entries[logged.name.casefold()] = ClassEntry(
                id=logged.ids[0],
                name=logged.name,
                photos=self.stage(photos.to_arrays()),
                images=len(photos),
                adapter=adapter if photos.has_adapted.any() else None,
                marks=logged.marks,
                views=tuple(logged.views[:MAX_VIEWS]),
            )

    def _write_photos(self) -> None:
        live = self.log.photo_ids()
        ids = [id_ for id_ in self._jpegs if id_ in live]
        if ids and len(live) > MAX_KEPT_PHOTOS:
            room = max(0, MAX_KEPT_PHOTOS - len(live & self.store.kept.ids()))
            if len(ids) > room:
                message = "a model keeps at most %s photos, so %d are learned but not kept"
                log.warning(message, f"{MAX_KEPT_PHOTOS:,}", len(ids) - room)
            ids = ids[:room]

        def write(id_: str) -> None:
            if jpeg := self._jpegs[id_](id_):
                self.store.kept.write(id_, jpeg)

        list(ordered_map(write, ids, WRITERS, WRITERS))


def forget_unused(cache: Cache, manifest: Manifest) -> None:
    for digest in cache.copy().keys() - manifest.blobs() - set(manifest.log.values()):
        cache.pop(digest, None)


def check_reject_rate(rate: float | None) -> None:
    if rate is not None and not (isinstance(rate, Real) and 0 < rate <= MAX_REJECT_RATE):
        raise EdgeCilError(f"the reject rate must be a fraction above 0 and at most {MAX_REJECT_RATE}, not {rate!r}")


def load_classifier(store: Store, before: Classifier | None = None) -> Classifier:
    """Load the current revision. A format-1 model is migrated in memory, so a read-only folder opens too."""
    manifest = store.manifest()
    if manifest.format == FORMAT:
        return Classifier(manifest, store.get, before)
    draft = Draft(store, manifest)
    return Classifier(draft.refit(set_aside_damaged=True), draft.read, before)
