"""Putting a model's classes into a pack, and a pack's classes into a model."""

import logging
from collections.abc import Sequence

from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.origins import Cutout
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.records import ClassRecord, PhotoRecord, Records, photo_key, scene_key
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
    return Pack.of(draft.manifest, records, draft.embeddings(ids), jpegs, draft.patches(ids))


def merge_classes(draft: Draft, pack: Pack, features: Photos, restore: bool) -> dict[str, int]:
    """Add what the model's corrections allow, and return how many photos each class gained."""
    gained: dict[str, int] = {}
    changes = ChangeLog([pack.records])
    offered = changes.all_classes()
    admissions = [admit(draft.log, one.name, one.photos, one.ids[0], restore) for one in offered]
    for logged, admission in zip(offered, admissions, strict=True):
        admission.explain()
        before = draft.ids(admission.name)
        sources = {id_: record.source for id_, record in logged.photos.items()}
        origins = {id_: record.origin for id_, record in logged.photos.items()}
        draft.add(admission.name, features.select(admission.photos), None, sources, True, logged.ids[0], origins)
        added = draft.ids(admission.name) - before
        for mark in logged.marks if added else ():
            draft.mark(admission.name, mark, True)
        if defects := {id_ for id_ in added if logged.photos[id_].defective}:
            draft.grade(admission.name, defects, True)
        gained[admission.name] = gained.get(admission.name, 0) + len(added)
        draft.keep(filter(draft.lacks, admission.photos & pack.jpegs.keys()), pack.jpegs.get)
    boxed, held = draft.log.boxed_scenes(), draft.log.scenes()
    for scene, record in changes.scenes().items():
        if scene in boxed or (record.blank and boxed):
            if scene not in held:
                draft.log.add_scene(scene, record.source, record.blank)
            draft.keep(filter(draft.lacks, pack.jpegs.keys() & {scene}), pack.jpegs.get)
    return gained


def _plain_records(draft: Draft, names: Sequence[str]) -> Records:
    """Return records that say only which photos these classes have, with no history and no device names."""
    classes, photos = {}, {}
    for logged in filter(None, map(draft.log.find, names)):
        classes[logged.ids[0]] = ClassRecord(name=logged.name)
        marks = logged.marks
        for id_ in draft.ids(logged.name):
            photos[photo_key(id_, logged.name)] = PhotoRecord(
                photo=id_,
                class_id=logged.ids[0],
                label=logged.name,
                source=logged.photos[id_].source,
                origin=logged.photos[id_].origin,
                marks=marks,
                defective=logged.photos[id_].defective,
            )
    boxed = {record.origin.scene for record in photos.values() if isinstance(record.origin, Cutout)}
    for scene, record in draft.log.scenes().items():
        if scene in boxed or (record.blank and boxed):
            photos[scene_key(scene)] = PhotoRecord(photo=scene, source=record.source, blank=record.blank)
    return Records.of(classes, photos)
