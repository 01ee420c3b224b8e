"""The change log says which photos belong to which classes. Everything else in a model is computed from it.

It is a map of last-writer-wins records, so merging logs gives the same result in any order. A class exists while it
has photos, and classes with the same name count as one.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from edge_cil_runtime.events import timestamp
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.model.origins import Cutout, Mark, Origin, View
from edge_cil_runtime.model.records import (
    MAX_CLOCK,
    MAX_FORMER_NAMES,
    AnyChange,
    Change,
    ClassRecord,
    PhotoRecord,
    Records,
    name_hash,
    photo_hash,
    photo_key,
    scene_key,
    shard_of,
)
from edge_cil_runtime.model.references import references


def clock_ms() -> int:
    return time.time_ns() // 10**6


@dataclass(frozen=True)
class LoggedClass:
    name: str
    ids: list[str]  # sorted; there are several if several devices created a class of this name
    photos: dict[str, PhotoRecord]  # by photo id

    @property
    def marks(self) -> tuple[Mark, ...]:
        return tuple(sorted({mark for record in self.photos.values() for mark in record.marks}))

    @property
    def views(self) -> list[View]:
        """The regions in which it was taught, the most used first."""
        origins = Counter(record.origin for record in self.photos.values() if isinstance(record.origin, View))
        return [view for view, _ in origins.most_common()]

    @property
    def cutouts(self) -> dict[str, Cutout]:
        """Its boxes, by photo id."""
        return {id_: record.origin for id_, record in self.photos.items() if isinstance(record.origin, Cutout)}


class ChangeLog:
    """A log in memory. All names that it is given must be clean."""

    def __init__(self, parts: Iterable[Records] = (), device: str = "") -> None:
        self.device = device
        self.classes: dict[str, ClassRecord] = {}
        self.photos: dict[str, PhotoRecord] = {}
        self.changed_shards: set[str] = set()
        self._members: dict[str, dict[str, PhotoRecord]] = defaultdict(dict)  # by class id, then by key
        self._keys: dict[str, list[str]] = defaultdict(list)  # by photo hash
        self._names: dict[str, str] = {}  # by class id
        self._ids: dict[str, set[str]] = defaultdict(set)  # by name key
        self._stale: set[str] = set()  # the class ids whose place in the two indexes above is out of date
        self._touched: set[str] = set()
        for part in parts:
            self.merge(part)
        self.changed_shards.clear()
        self.take_touched()

    def find(self, name: str) -> LoggedClass | None:
        self._reindex()
        if not (ids := sorted(self._ids.get(name.casefold(), ()))):
            return None
        records = sorted(item for id_ in ids for item in self._members[id_].items())
        return LoggedClass(self._names[ids[0]], ids, {record.photo: record for _, record in records if record.photo})

    def all_classes(self) -> list[LoggedClass]:
        self._reindex()
        return [logged for key in sorted(self._ids) if (logged := self.find(key))]

    def name_of(self, class_id: str) -> str | None:
        self._reindex()
        return self._names.get(class_id)

    def records_of(self, photo: str) -> dict[str, PhotoRecord]:
        """Return a photo's records by key, tombstones included."""
        return {key: self.photos[key] for key in self._keys.get(photo_hash(photo), ())}

    def id_in_use(self, photo: str, format_1_id: str) -> str:
        """Return the id under which the log knows a photo, or will know it."""
        return format_1_id if photo_hash(format_1_id) in self._keys else photo

    def photo_ids(self) -> set[str]:
        return {record.photo for record in self.photos.values() if record.photo}

    def scenes(self) -> dict[str, PhotoRecord]:
        return {record.photo: record for record in self.photos.values() if record.photo and not record.class_id}

    def boxed_scenes(self) -> set[str]:
        return {record.origin.scene for record in self.photos.values() if isinstance(record.origin, Cutout)}

    def inspected_classes(self) -> list[LoggedClass]:
        self._reindex()
        marked = {self._names[one.class_id] for one in self.photos.values() if one.class_id and "inspect" in one.marks}
        return list(filter(None, map(self.find, sorted(marked))))

    def patch_ids(self, available: Container[str] | None = None) -> set[str]:
        """Return the photos whose patch features the model needs or, of those `available`, will use."""
        inspected = [(logged.photos, defective) for logged in self.inspected_classes() for defective in (False, True)]
        return self.boxed_scenes().union(self.scenes(), *(references(*one, available) for one in inspected))

    def records(self) -> Records:
        return Records.of(self.classes, self.photos)

    def shards(self, names: Collection[str]) -> dict[str, Records]:
        classes, photos = _by_shard(self.classes, names), _by_shard(self.photos, names)
        return {name: Records.of(classes[name], photos[name]) for name in names}

    def take_touched(self) -> set[str]:
        """Return the name keys of the classes that changed since the last call."""
        self._reindex()
        touched, self._touched = self._touched, set()
        return touched

    def merge(self, records: Records) -> None:
        """Take each record that is newer than ours."""
        for class_id, class_record in records.classes.items():
            if class_record.supersedes(self.classes.get(class_id)):
                self._put_class(class_id, class_record)
        for key, record in records.photos.items():
            if record.supersedes(self.photos.get(key)):
                self._put_photo(key, record)

    def add(
        self,
        name: str,
        sources: Mapping[str, str],
        imported: bool = False,
        class_id: str | None = None,
        origins: Mapping[str, Origin | None] = {},
    ) -> None:
        """Add photos to a class, and create the class if necessary.

        Args:
            name: The class.
            sources: The file or camera name of each photo, by photo id.
            imported: The photos come from a data set or a pack, and yield to a correction on any device.
            class_id: The id to give a new class, if it is free.
            origins: What the photos were cut from, by photo id.
        """
        logged, added = self.find(name), timestamp()
        marks = logged.marks if logged else ()
        if not (new := sorted(sources.keys() - (logged.photos if logged else ()))):
            return
        if logged:
            name, class_id = logged.name, logged.ids[0]
        else:
            # A folder's name identifies a class. A typed name may be a mistake, so the photos count too.
            class_id = self._create(name, () if imported else new[:1], class_id)
        for photo in new:
            key = self._free_key(photo, name)
            before = self.photos.get(key)
            record = PhotoRecord(
                clock=0 if imported and not before else self._next_clock(before),
                device=self.device,
                photo=photo,
                class_id=class_id,
                label=name,
                source=sources[photo],
                added=added,
                removed_from=before.removed_from if before else (),
                origin=origins.get(photo),
                marks=marks,
            )
            self._put_photo(key, record)

    def add_scene(self, scene: str, source: str, blank: bool) -> None:
        self._write_photo(scene_key(scene), photo=scene, source=source, added=timestamp(), blank=blank)

    def mark(self, name: str, mark: Mark, on: bool) -> None:
        """Give a class a mark, or take it off. This does not bring back a photo that another device has removed."""
        logged = self.find(name)
        for key, record in self._records_in(logged) if logged else ():
            if (mark in record.marks) != on:
                self._put_photo(key, _amend(record, marks=tuple(sorted({*record.marks} ^ {mark}))))

    def grade(self, name: str, photos: Collection[str], defective: bool, renew: Container[str] = ()) -> None:
        """Say whether these photos of a class show defects. Those to `renew` count as taught just now."""
        logged, added = self.find(name), timestamp()
        for key, record in self._records_in(logged) if logged else ():
            if record.photo in photos and (record.defective != defective or record.photo in renew):
                self._write_photo(key, **record.value() | {"defective": defective, "added": added})

    def adopt(self, class_id: str, name: str, photos: Iterable[str]) -> None:
        """Write the missing records of a stored class. They are the same on every device, and yield to any other."""
        if class_id not in self.classes:
            self._put_class(class_id, ClassRecord(name=name))
        logged = self.find(name)
        for photo in set(photos).difference(logged.photos if logged else ()):
            self._put_photo(self._free_key(photo, name), PhotoRecord(photo=photo, class_id=class_id, label=name))

    def rename(self, name: str, new_name: str) -> None:
        for class_id in self._all_ids(name):
            self._write_class(class_id, name=new_name, former_names=self._with_former_name(class_id, name))

    def forget(self, name: str) -> None:
        ids, logged = self._all_ids(name), self.find(name)
        self.remove(name, logged.photos if logged else ())
        for class_id in ids:
            self._write_class(class_id, former_names=self._with_former_name(class_id, name), forgotten=True)

    def remove(self, name: str, photos: Collection[str], move_to: str | None = None) -> None:
        """Take photos out of a class, and optionally put them in another."""
        if not (logged := self.find(name)) or not photos:
            return
        placement: dict[str, Any] = {}
        if move_to:
            target = self.find(move_to)
            class_id = target.ids[0] if target else self._create(move_to, [min(photos)])
            placement = {"class_id": class_id, "label": target.name if target else move_to}
            placement["marks"] = target.marks if target else ()
        for key, record in self._records_in(logged):
            if record.photo in photos:
                removed_from = _remember(record.removed_from, name, record.label or name)
                fields = record.value() | placement if move_to else {}
                self._write_photo(key, **fields | {"removed_from": removed_from})
        self._drop_scenes({cutout.scene for id_, cutout in logged.cutouts.items() if id_ in photos})

    def regroup(self, joining: LoggedClass, target: LoggedClass) -> None:
        """Give one class's photos another's id, so that they stay together whatever other devices rename."""
        placement = {"class_id": target.ids[0], "label": target.name, "marks": target.marks}
        for key, record in self._records_in(joining):
            self._write_photo(key, **record.value() | placement)

    def restore(self, earlier: "ChangeLog") -> None:
        """Return to an earlier state by writing new records, so that the undo reaches other devices too."""
        for class_id, class_record in list(self.classes.items()):
            if class_id not in earlier.classes and class_record.value() != ClassRecord().value():
                self._write_class(class_id)
        for key, record in list(self.photos.items()):
            if key not in earlier.photos and record.photo:
                self._write_photo(key)
        for class_id, class_record in earlier.classes.items():
            if _differs(self.classes.get(class_id), class_record):
                self._write_class(class_id, **class_record.value())
        for key, record in earlier.photos.items():
            if _differs(self.photos.get(key), record):
                self._write_photo(key, **record.value())

    def erase_old_names(self) -> None:
        """Remove every name that no class has any longer, and the scenes that two devices have emptied between them."""
        self._drop_scenes({scene for scene, record in self.scenes().items() if not record.blank})
        for class_id, class_record in list(self.classes.items()):
            if class_record.name and not self.name_of(class_id):
                former_names = _remember(class_record.former_names, class_record.name)
                self._put_class(class_id, _amend(class_record, name=None, former_names=former_names))
        for class_id, name in list(self._names.items()):
            for key, record in list(self._members[class_id].items()):
                if record.label != name:
                    self._put_photo(key, _amend(record, label=name))

    def _records_in(self, logged: LoggedClass) -> list[tuple[str, PhotoRecord]]:
        return [item for id_ in logged.ids for item in self._members[id_].items()]

    def _drop_scenes(self, scenes: set[str]) -> None:
        """Remove those of these scenes that have lost their last box. With no box left at all, remove every scene."""
        if scenes:
            boxed = self.boxed_scenes()
            for scene in scenes - boxed if boxed else self.scenes():
                self._write_photo(scene_key(scene))

    def _create(self, name: str, seed: Iterable[str], preferred: str | None = None) -> str:
        seed = tuple(seed)
        attempts = (id_of(name.casefold(), *seed, attempt) for attempt in count())
        if preferred is None or self.name_of(preferred):
            preferred = next(class_id for class_id in attempts if not self.name_of(class_id))
        if preferred in self.classes:
            self._write_class(preferred, name=name)
        else:
            self._put_class(preferred, ClassRecord(name=name))  # at clock 0, so that a rename anywhere overrides it
        return preferred

    def _all_ids(self, name: str) -> list[str]:
        """Return the ids with this name, including those with no photos, which another device may still add to."""
        self._reindex()
        key = name.casefold()
        named = {class_id for class_id, record in self.classes.items() if (record.name or "").casefold() == key}
        return sorted(named.union(self._ids.get(key, ())))

    def _free_key(self, photo: str, name: str) -> str:
        keys: Iterator[str] = (photo_key(photo, name, attempt) for attempt in count())
        return next(key for key in keys if key not in self.photos or not self.photos[key].photo)

    def _with_former_name(self, class_id: str, name: str) -> tuple[str, ...]:
        return _remember(self.classes.get(class_id, ClassRecord()).former_names, name)

    def _next_clock(self, before: Change | None) -> int:
        """A hybrid clock: the time of day, but always later than the replaced record, however wrong our clock is."""
        return min(max(clock_ms(), before.clock + 1 if before else 1), MAX_CLOCK)

    def _write_class(self, key: str, /, **value: Any) -> None:
        self._put_class(key, ClassRecord(clock=self._next_clock(self.classes.get(key)), device=self.device, **value))

    def _write_photo(self, key: str, /, **value: Any) -> None:
        self._put_photo(key, PhotoRecord(clock=self._next_clock(self.photos.get(key)), device=self.device, **value))

    def _put_class(self, class_id: str, record: ClassRecord) -> None:
        self.classes[class_id] = record
        self.changed_shards.add(shard_of(class_id))
        self._stale.add(class_id)

    def _put_photo(self, key: str, record: PhotoRecord) -> None:
        before = self.photos.get(key)
        if before is None:
            self._keys[key[:16]].append(key)
        elif before.class_id:
            del self._members[before.class_id][key]
            self._stale.add(before.class_id)
        if record.class_id:
            self._members[record.class_id][key] = record
            self._stale.add(record.class_id)
        self.photos[key] = record
        self.changed_shards.add(shard_of(key))

    def _reindex(self) -> None:
        while self._stale:
            class_id = self._stale.pop()
            if old_name := self._names.pop(class_id, None):
                self._ids[old_name.casefold()].remove(class_id)
                self._touched.add(old_name.casefold())
            if members := self._members[class_id].values():
                record = self.classes.get(class_id)
                # One device can forget a class while another adds photos to it. Those photos keep it alive.
                name = (record and record.name) or max((one.added, one.label or "") for one in members)[1]
                self._names[class_id] = name
                self._ids[name.casefold()].add(class_id)
                self._touched.add(name.casefold())


def _by_shard(records: dict[str, AnyChange], names: Collection[str]) -> dict[str, dict[str, AnyChange]]:
    shards: dict[str, dict[str, AnyChange]] = {name: {} for name in names}
    for key, record in records.items():
        if (shard := shards.get(shard_of(key))) is not None:
            shard[key] = record
    return shards


def _remember(hashes: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*hashes, *map(name_hash, names)]))[-MAX_FORMER_NAMES:]


def _differs(current: Change | None, wanted: Change) -> bool:
    return current is None or (current is not wanted and current.value() != wanted.value())


def _amend(record: AnyChange, **fields: Any) -> AnyChange:
    return record.model_copy(update={**fields, "amended": min(record.amended + 1, MAX_CLOCK)})
