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
            log.info("%r is named %r in this model", self.offered_name, self.name)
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
    target = changes.find(name) or changes.find(_renamed_to(changes, name, class_id) or name)
    today, ids = (target.name, target.ids) if target else (name, [])
    if restore:
        return Admission(name, today, set(photos), 0)
    former = (changes.classes[id_].former_names for id_ in ids if id_ in changes.classes)
    names = {name_hash(name), name_hash(today)}.union(*former)

    def corrected(photo: str) -> bool:
        records = changes.records_of(photo)
        if any(record.class_id in ids for record in records.values()):
            return False
        taught_as_this = records.get(photo_key(photo, name))
        removed = any(names.intersection(record.removed_from) for record in records.values())
        return removed or bool(taught_as_this and taught_as_this.photo)

    refused = set(filter(corrected, photos))
    # A forgotten class stays forgotten even if it has grown elsewhere. With none of its old photos, it is a new class.
    if refused and not target and _was_forgotten(changes, name):
        refused = set(photos)
    return Admission(name, today, set(photos) - refused, len(refused))


def _renamed_to(changes: ChangeLog, name: str, class_id: str | None) -> str | None:
    if class_id and (same := changes.name_of(class_id)):
        return same
    hashed = name_hash(name)
    renamed = [(record.clock, id_) for id_, record in changes.classes.items() if hashed in record.former_names]
    names = (changes.classes[id_].name or changes.name_of(id_) for _, id_ in sorted(renamed, reverse=True))
    return next((today for today in names if today and changes.find(today)), None)


def _was_forgotten(changes: ChangeLog, name: str) -> bool:
    hashed = name_hash(name)
    return any(record.forgotten and hashed in record.former_names for record in changes.classes.values())
