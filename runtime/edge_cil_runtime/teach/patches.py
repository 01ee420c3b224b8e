"""The patch features that a model stores for some photos. They are computed from the JPEG that is kept."""

import logging
from collections.abc import Callable, Collection, Mapping

import numpy as np
from PIL import Image, ImageOps

from edge_cil_runtime.classify.preprocess import HEADROOM
from edge_cil_runtime.detect.grid import SIDE, quantise
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.model.kept import to_jpeg
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.draft import Draft, ReadJpeg
from edge_cil_runtime.teach.inspected import BATCH, References, poses_of
from edge_cil_runtime.threads import batched

log = logging.getLogger("edge_cil")

Patches = Mapping[str, Arrays]  # by photo id


def large_jpeg(image: Image.Image) -> bytes:
    """Encode a photo at the size that patch features need."""
    return to_jpeg(image, round(HEADROOM * SIDE))


def compute_patches(ids: Collection[str], read: ReadJpeg, open_snapshot: Callable[[], Snapshot]) -> Patches:
    """Return the features of each photo and of its mirror image, and skip the photos that `read` does not have."""
    patches = {}
    for id_ in sorted(ids):
        if jpeg := read(id_):
            image = open_image(jpeg, name=f"photo {id_}")
            views = [open_snapshot().patch_grid(one) for one in (image, ImageOps.mirror(image))]
            patches[id_] = quantise(np.stack(views))
    return patches


def patches_for(draft: Draft, ids: Collection[str], read: ReadJpeg, open_snapshot: Callable[[], Snapshot]) -> Patches:
    """Compute the features that these photos need, as scenes or as the references of an inspected class."""
    scenes = draft.log.boxed_scenes().union(draft.log.scenes())
    patches = dict(compute_patches(scenes.intersection(ids), read, open_snapshot))
    for logged in draft.log.inspected_classes():
        jpegs = {id_: jpeg for id_ in sorted((logged.photos.keys() - scenes) & set(ids)) if (jpeg := read(id_))}
        if jpegs:
            made = References(open_snapshot(), poses_of(draft.manifest, logged, draft.read))
            for defective in (False, True):
                own = (id_ for id_ in jpegs if logged.photos[id_].defective == defective)
                for batch in batched(own, BATCH):
                    made.add([(id_, open_image(jpegs[id_], name=f"photo {id_}")) for id_ in batch], defective)
            patches |= made.arrays
    return patches


def complete_references(draft: Draft, open_snapshot: Callable[[], Snapshot]) -> None:
    """Embed the kept photos that a change has made references, such as those that replace a forgotten one."""
    if any("inspect" in entry.marks for entry in draft.entries()):
        complete_patches(draft, {}, draft.jpeg, open_snapshot)


def complete_patches(draft: Draft, offered: Patches, read: ReadJpeg, open_snapshot: Callable[[], Snapshot]) -> None:
    """Give a transaction the patch features that it lacks: those offered, or else new ones from a JPEG."""
    missing = draft.missing_patches()
    draft.add_patches({id_: offered[id_] for id_ in missing & offered.keys()})
    try:
        new = patches_for(
            draft, missing - offered.keys(), lambda id_: read(id_) or draft.store.kept.read(id_), open_snapshot
        )
    except EdgeCilError as error:  # for example a Jetson's model on a laptop
        log.warning("some photos with boxes or of inspected parts are not learned yet, and need a rebuild: %s", error)
    else:
        draft.add_patches(new)
