"""The change log says which photos belong to which classes. Everything else in a model is computed from it.

It is a map of last-writer-wins records, so merging logs gives the same result in any order. A class exists while it
has photos, and classes with the same name count as one.
"""

import time
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from edge_cil_runtime.events import timestamp
from edge_cil_runtime.model.log_index import LoggedClass, LogIndex
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.model.origins import Mark, Origin
from edge_cil_runtime.model.records import (
    MAX_CLOCK,
    MAX_FORMER_NAMES,
    AnyChange,
    Change,
    ClassRecord,
    PhotoRecord,
    Records,
    name_hash,
    photo_key,
    scene_key,
)


def clock_ms() -> int:
    return time.time_ns() // 10**6


class ChangeLog(LogIndex):
    """Turns each edit into new records. Names must have passed through `clean_name`."""

    def __init__(self, parts: Iterable[Records] = (), device: str = "") -> None:
        super().__init__(parts)
        self.device = device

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

    def _drop_scenes(self, scenes: set[str]) -> None:
        """Remove each of these scenes that has lost its last box. If the model has no box left, remove all scenes."""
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


def _remember(hashes: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*hashes, *map(name_hash, names)]))[-MAX_FORMER_NAMES:]


def _differs(current: Change | None, wanted: Change) -> bool:
    return current is None or (current is not wanted and current.value() != wanted.value())


def _amend(record: AnyChange, **fields: Any) -> AnyChange:
    return record.model_copy(update={**fields, "amended": min(record.amended + 1, MAX_CLOCK)})
