"""The records of a change log in memory, with the indexes that find a class or a photo among them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from edge_cil_runtime.model.origins import Cutout, Mark, View
from edge_cil_runtime.model.records import (
    AnyChange,
    ClassRecord,
    PhotoRecord,
    Records,
    photo_hash,
    shard_of,
)
from edge_cil_runtime.model.references import references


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


class LogIndex:
    """It answers queries and merges records. `ChangeLog` adds the edits that write new records."""

    def __init__(self, parts: Iterable[Records] = ()) -> None:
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

    def _records_in(self, logged: LoggedClass) -> list[tuple[str, PhotoRecord]]:
        return [item for id_ in logged.ids for item in self._members[id_].items()]

    def _all_ids(self, name: str) -> list[str]:
        """Return the ids with this name, including those with no photos, which another device may still add to."""
        self._reindex()
        key = name.casefold()
        named = {class_id for class_id, record in self.classes.items() if (record.name or "").casefold() == key}
        return sorted(named.union(self._ids.get(key, ())))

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
