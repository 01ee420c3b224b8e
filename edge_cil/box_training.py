"""`train` on photos with boxes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from edge_cil.console import progress
from edge_cil.settings import PathLike
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.errors import require
from edge_cil_runtime.loaded import open_editor
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.boxed import BoxedPhoto, check_photos

log = logging.getLogger("edge_cil")

BOX_BACKBONE = {"backbone": "vit_small_patch14_dinov2.lvd142m", "size": 224, "patch_blocks": "6,8,10,12"}


def box_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a new model that is to find objects. What the user gave wins."""
    suits = options.get("backbone", BOX_BACKBONE["backbone"]) == BOX_BACKBONE["backbone"] and "depth" not in options
    return {**(BOX_BACKBONE if suits else {"backbone": BOX_BACKBONE["backbone"]}), **options}


def train_on_boxes(
    folder: PathLike,
    photos: Sequence[BoxedPhoto],
    options: Mapping[str, Any],
    keep_photos: bool | None,
    reject_rate: float | None,
    restore: bool,
) -> None:
    if TrainSettings(**options).epochs and "epochs" in options:
        log.warning("boxes are fitted in closed form, so the epochs are not used")
    exists = Store(folder).exists()
    if not exists:
        check_photos(photos)  # a bad photo must not leave an empty model behind
    if not exists or options.keys() - {"epochs"}:  # the trainer refuses options that an existing model contradicts
        trainer = require("edge_cil.training.train", "train").Trainer
        trainer(folder, options if exists else box_options(options), keep_photos=keep_photos).create()
    with open_editor(folder) as editor, progress("learning the boxes", len(photos)) as advance:
        if not any(editor.teach_boxes(photos, keep_photos, reject_rate, restore, advance).values()):
            log.info("%s has no new boxes to learn from these photos", folder)
