"""`train` and `merge` import old data. This keeps them from undoing what people have corrected since."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.names import clean_name
from edge_cil_runtime.model.records import name_hash, photo_key
from edge_cil_runtime.teach.report import counted

log = logging.getLogger("edge_cil")


@dataclass(frozen=True)
class Admission:
    """What a model accepts of one imported class."""

    offered_name: str
    name: str  # the class's name today
    photos: set[str]
    refused: int  # photos that someone has removed or moved

    def explain(self) -> None:
        if self.name.casefold() != self.offered_name.casefold():
            log.warning("%r is named %r in this model, so its photos go there", self.offered_name, self.name)
        if self.refused:
            photos = counted(self.refused, "photo", "photos")
            log.warning(
                "%s: skipped %s, forgotten or moved earlier; to add them anyway, give --restore", self.name, photos
            )


def admit(
    changes: ChangeLog, name: str, photos: Collection[str], class_id: str | None = None, restore: bool = False
) -> Admission:
    """Decide which class an imported class joins, and with which photos. With `restore`, all are accepted."""
    name = clean_name(name)
    target = changes.find(name)
    renamed = None if target else changes.find(_renamed_to(changes, name, class_id) or name)
    if renamed and not (restore and renamed.photos.keys().isdisjoint(photos)):
        target = renamed
    today, ids = (target.name, target.ids) if target else (name, [])
    if restore:
        return Admission(name, today, set(photos), 0)
    history = [changes.classes[id_] for id_ in ids or _former_owners(changes, name, class_id) if id_ in changes.classes]
    names = {name_hash(name), name_hash(today)}.union(*(record.former_names for record in history))

    def corrected(photo: str) -> bool:
        records = changes.records_of(photo)
        if any(record.class_id in ids for record in records.values()):
            return False
        taught_as_this = records.get(photo_key(photo, name))
        removed = any(names.intersection(record.removed_from) for record in records.values())
        return removed or bool(taught_as_this and taught_as_this.photo)

    refused = set(filter(corrected, photos))
    # A forgotten class stays forgotten even if it has grown elsewhere. With none of its old photos, it is a new class.
    if refused and not target and any(record.forgotten for record in history):
        refused = set(photos)
    return Admission(name, today, set(photos) - refused, len(refused))


def _former_owners(changes: ChangeLog, name: str, class_id: str | None) -> list[str]:
    """Return the ids of the classes that an imported one may be: its own id, then those that once had its name."""
    hashed = name_hash(name)
    owners = sorted((record.clock, id_) for id_, record in changes.classes.items() if hashed in record.former_names)
    return [*filter(None, [class_id]), *(id_ for _, id_ in reversed(owners))]


def _renamed_to(changes: ChangeLog, name: str, class_id: str | None) -> str | None:
    """A class that was merged into another has no photos of its own, but its record has the other's name."""
    owners = (id_ for id_ in _former_owners(changes, name, class_id) if id_ in changes.classes)
    names = (changes.name_of(id_) or changes.classes[id_].name for id_ in owners)
    return next((today for today in names if today and changes.find(today)), None)
