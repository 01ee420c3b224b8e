"""The embeddings that a change needs. They are slow to compute, so this runs before other writers are locked out."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.intake import NamedImage, decode_photos, embed, embed_jpegs, jpeg_of
from edge_cil_runtime.teach.packs import Pack


def adapter_of(draft: Draft, name: str, snapshot: Snapshot) -> str | None:
    entry = draft.find(name)
    return entry.adapter if entry and entry.adapter in snapshot.classifier.adapters else None


def features_to_teach(
    draft: Draft, name: str, images: Sequence[ImageLike | NamedImage], snapshot: Snapshot, adapter: str | None
) -> tuple[Photos, dict[str, str], dict[str, bytes]]:
    """Return the features, the sources and the JPEGs to keep. An embedding that the model has is used again."""
    manifest, changes, preprocessing = draft.manifest, draft.log, snapshot.preprocessing
    reusable = draft.ids(name) if adapter else draft.embedded_ids()
    sources: dict[str, str] = {}
    jpegs: dict[str, bytes] = {}

    def new_inputs() -> Iterator[tuple[str, np.ndarray]]:
        for photo in decode_photos(images, preprocessing, manifest.format_1_preprocessing):
            if (id_ := changes.id_in_use(photo.id, photo.format_1_id)) in sources:
                continue
            sources[id_] = photo.source
            if manifest.keep_photos and not draft.store.kept.read(id_):
                jpegs[id_] = jpeg_of(photo.image, preprocessing)
            if id_ not in reusable:
                yield id_, photo.pixels

    embedded = embed(new_inputs(), snapshot, adapter)
    return Photos.join([embedded, draft.embeddings(reusable & sources.keys())]), sources, jpegs


def features_to_receive(
    pack: Pack, draft: Draft, ids: Collection[str], open_snapshot: Callable[[], Snapshot]
) -> Photos:
    """Return features for those of these photos that it can: the model's own, new ones, or the pack's.

    Another engine's embeddings compete less fairly than this one's, so they are used only for want of the photo.
    """
    own = draft.embeddings(ids)
    offered = pack.embeddings_for(draft.manifest).select(ids)
    if not (with_jpeg := pack.jpegs.keys() & set(ids).difference(own.ids)):
        return Photos.join([own, offered])
    try:
        snapshot = open_snapshot()
    except EdgeCilError:  # for example a Jetson's model on a laptop
        if with_jpeg.issubset(offered.ids):
            return Photos.join([own, offered])
        raise
    foreign = with_jpeg.difference(offered[offered.engines == snapshot.encoder.int8_id].ids)
    return Photos.join([own, embed_jpegs(sorted(foreign), pack.jpegs.get, snapshot), offered])


def features_of_kept(draft: Draft, ids: set[str], snapshot: Snapshot) -> list[tuple[str, Photos, str | None]]:
    """Embed these kept photos again. Return each class's name, its new features, and the adapter that made them."""
    classes = []
    for logged in draft.log.all_classes():
        if chosen := sorted(ids.intersection(logged.photos)):
            adapter = adapter_of(draft, logged.name, snapshot)
            classes.append((logged.name, embed_jpegs(chosen, draft.store.kept.read, snapshot, adapter), adapter))
    return classes
