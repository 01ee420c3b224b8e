"""Putting one model in another's place, without losing what the other was taught."""

import logging

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.settings import DEFAULT_REJECT_RATE
from edge_cil_runtime.teach.differences import differences, summarise
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.intake import embed_jpegs
from edge_cil_runtime.teach.patches import complete_patches
from edge_cil_runtime.teach.report import counted

log = logging.getLogger("edge_cil")


def classes_at_risk(new: Draft, old: Draft) -> list[str]:
    """Return the classes of `old` that could not move to `new`: it has another network, and their photos are gone."""
    if new.manifest.embedding_key == old.manifest.embedding_key:
        return []
    usable, answered = new.embedded_ids() | old.kept_ids(), old.embedded_ids()
    classes = ChangeLog([new.log.records(), old.log.records()]).all_classes()
    return [one.name for one in classes if usable.isdisjoint(one.photos) and not answered.isdisjoint(one.photos)]


def check_nothing_is_lost(source: Store, destination: Store) -> None:
    if destination.exists() and (lost := classes_at_risk(Editor(source).read(), Editor(destination).read())):
        raise EdgeCilError(
            f"{destination.folder} would lose {name_some(lost)}: it has another network, and did not keep those "
            "photos; export to a new folder, or give --replace to drop them"
        )


def install(
    source: Editor, destination: Store, change: str, with_photos: bool = False, replace: bool = False
) -> Manifest:
    """Commit the source's current revision to the destination, whose own revisions stay in its history.

    Unless `replace` is set, the destination's classes and corrections are merged in.
    """
    manifest = source.store.manifest()
    with destination.locked():
        old = Editor(destination).read() if destination.exists() and not replace else None
        source.store.copy_blobs(manifest, destination)
        draft = Draft(destination, manifest)
        draft.update(sources=(), pending=())
        draft.configure(keep_photos=True if with_photos else _keeps_photos(destination))
        if old:
            _merge(old, draft, source)
        if with_photos:
            draft.keep(filter(draft.lacks, draft.log.photo_ids()), source.store.kept.read)
        return draft.commit(change)


def _keeps_photos(store: Store) -> bool | None:
    return next((manifest.keep_photos for manifest in store.readable_manifests()), None)


def _merge(old: Draft, draft: Draft, source: Editor) -> None:
    records = old.log.records()
    missing = ChangeLog([draft.log.records(), records]).records().class_photo_ids() - draft.embedded_ids()
    if old.manifest.embedding_key == draft.manifest.embedding_key:
        features = old.embeddings(missing)
    else:
        kept = sorted(missing & old.kept_ids())
        features = embed_jpegs(kept, old.store.kept.read, source.snapshot()) if kept else old.embeddings(())
        if left_out := len(missing & old.embedded_ids()) - len(features.select(old.embedded_ids())):
            log.warning(
                "the new network cannot use %s that %s did not keep",
                counted(left_out, "photo", "photos"),
                old.store.folder,
            )
    before = draft.log.all_classes()
    draft.receive(records, features)
    offered = old.patches(draft.missing_patches()) if old.manifest.patch_key == draft.manifest.patch_key else {}
    complete_patches(draft, offered, old.store.kept.read, source.snapshot)
    if changes := differences(before, draft.log.all_classes()):
        log.info("keeping the changes that were made in %s (%s)", old.store.folder, summarise(changes))
    draft.update(
        sources=old.manifest.sources,
        format_1_preprocessing=old.manifest.format_1_preprocessing or draft.manifest.format_1_preprocessing,
    )
    if draft.manifest.reject_rate == DEFAULT_REJECT_RATE:
        draft.configure(reject_rate=old.manifest.reject_rate)
