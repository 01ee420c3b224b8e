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


def complete_patches(draft: Draft, offered: Patches, read: ReadJpeg, open_snapshot: Callable[[], Snapshot]) -> None:
    """Give a transaction the patch features that it lacks: those offered, or else new ones from a JPEG."""
    missing = draft.missing_patches()
    draft.add_patches({id_: offered[id_] for id_ in missing & offered.keys()})
    try:
        new = compute_patches(
            missing - offered.keys(), lambda id_: read(id_) or draft.store.kept.read(id_), open_snapshot
        )
    except EdgeCilError as error:  # for example a Jetson's model on a laptop
        log.warning("some photos with boxes are not learned yet, and need a rebuild: %s", error)
    else:
        draft.add_patches(new)
