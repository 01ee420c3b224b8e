"""Putting a model's classes into a pack, and a pack's classes into a model."""

import logging
from collections.abc import Sequence

from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.records import ClassRecord, PhotoRecord, Records, photo_key
from edge_cil_runtime.teach.corrections import admit
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.packs import Pack

log = logging.getLogger("edge_cil")


def pack_classes(draft: Draft, names: Sequence[str], with_photos: bool) -> Pack:
    records = _plain_records(draft, names)
    ids = sorted(records.photo_ids())
    jpegs = {id_: jpeg for id_ in ids if with_photos and (jpeg := draft.store.kept.read(id_))}
    if with_photos and len(jpegs) < len(ids):
        log.warning(
            "%d of the %d photos are not kept, so only their embeddings are packed", len(ids) - len(jpegs), len(ids)
        )
    return Pack.of(draft.manifest, records, draft.embeddings(ids), jpegs)


def merge_classes(draft: Draft, pack: Pack, features: Photos, restore: bool) -> dict[str, int]:
    """Add what the model's corrections allow, and return how many photos each class gained."""
    gained: dict[str, int] = {}
    offered = ChangeLog([pack.records]).all_classes()
    admissions = [admit(draft.log, one.name, one.photos, one.ids[0], restore) for one in offered]
    for logged, admission in zip(offered, admissions, strict=True):
        admission.explain()
        before = len(draft.ids(admission.name))
        sources = {id_: record.source for id_, record in logged.photos.items()}
        draft.add(admission.name, features.select(admission.photos), None, sources, True, logged.ids[0])
        gained[admission.name] = gained.get(admission.name, 0) + len(draft.ids(admission.name)) - before
        draft.keep(filter(draft.lacks, admission.photos & pack.jpegs.keys()), pack.jpegs.get)
    return gained


def _plain_records(draft: Draft, names: Sequence[str]) -> Records:
    """Return records that say only which photos these classes have, with no history and no device names."""
    classes, photos = {}, {}
    for logged in filter(None, map(draft.log.find, names)):
        classes[logged.ids[0]] = ClassRecord(name=logged.name)
        for id_ in draft.ids(logged.name):
            record = PhotoRecord(photo=id_, class_id=logged.ids[0], label=logged.name, source=logged.photos[id_].source)
            photos[photo_key(id_, logged.name)] = record
    return Records.of(classes, photos)
