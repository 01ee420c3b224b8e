"""The embeddings that a change needs. They are slow to compute, so this runs before other writers are locked out."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.origins import Origin
from edge_cil_runtime.model.photos import NO_PHOTOS, Photos
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.intake import DecodedPhoto, embed, embed_jpegs, jpeg_of
from edge_cil_runtime.teach.packs import Pack


def adapter_of(draft: Draft, name: str, snapshot: Snapshot) -> str | None:
    entry = draft.find(name)
    return entry.adapter if entry and entry.adapter in snapshot.classifier.adapters else None


@dataclass
class Lesson:
    """Photos that are ready to join a class. The dictionaries are by photo id."""

    adapter: str | None  # the adapter that made their adapted embeddings
    features: Photos = NO_PHOTOS
    sources: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Origin | None] = field(default_factory=dict)
    jpegs: dict[str, bytes] = field(default_factory=dict)  # those to keep
    known: dict[str, np.ndarray] = field(default_factory=dict)  # first passes that have been run already

    def embed(self, draft: Draft, name: str, photos: Iterable[DecodedPhoto], snapshot: Snapshot) -> None:
        """Embed more photos, and reuse the embeddings that the model already has."""
        # Both are read now, because another writer may delete their files while the photos are decoded.
        changes, reusable = draft.log, draft.ids(name) if self.adapter else draft.embedded_ids()

        def new_inputs() -> Iterator[tuple[str, np.ndarray]]:
            for photo in photos:
                if (id_ := changes.id_in_use(photo.id, photo.format_1_id)) in self.sources:
                    continue
                self.sources[id_], self.origins[id_] = photo.source, photo.origin
                if draft.lacks(id_):
                    self.jpegs[id_] = jpeg_of(photo.image, snapshot.preprocessing)
                if id_ not in reusable:
                    yield id_, photo.pixels

        embedded = embed(new_inputs(), snapshot, self.adapter, self.known)
        self.features = Photos.join([self.features, embedded, draft.embeddings(reusable & self.sources.keys())])

    def add_to(self, draft: Draft, name: str, only: Collection[str] | None = None, imported: bool = False) -> None:
        features = self.features if only is None else self.features.select(only)
        adapter = self.adapter if draft.find(name) else None
        draft.add(name, features, adapter, self.sources, imported, origins=self.origins)
        draft.keep(self.jpegs.keys() & features.ids, self.jpegs.get)


def features_to_receive(
    pack: Pack, draft: Draft, ids: Collection[str], open_snapshot: Callable[[], Snapshot]
) -> Photos:
    """Return the features of these photos: the model's own, new ones from the pack's JPEGs, or else the pack's.

    Embeddings from another engine carry its quantisation bias, so they are used only if the JPEG is missing.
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
