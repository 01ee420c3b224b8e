"""`teach`: learn from photos or from a few seconds of camera, and create the model if there is none."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any

from edge_cil.box_training import box_options
from edge_cil.data.boxes import boxes_beside, read_boxes
from edge_cil.filming import film
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.images import ImageLike, expand_folders, is_image_name
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.names import clean_name, name_key
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.pipeline.regions import kept_region
from edge_cil_runtime.settings import LoadSettings, StreamSettings
from edge_cil_runtime.sources.frames import Roi
from edge_cil_runtime.sources.opening import open_source
from edge_cil_runtime.teach.boxed import BoxedPhoto, check_photos, of_class
from edge_cil_runtime.teach.draft import check_reject_rate
from edge_cil_runtime.teach.grades import refuse_mixed_grades
from edge_cil_runtime.teach.intake import decode_photos
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")

INSPECTION_BACKBONE = {
    "backbone": "vit_small_patch14_dinov2.lvd142m",
    "size": 168,
    "depth": 10,
    "patch_blocks": "4,7,10",
    "blocks": 3,  # even unused adapters cost time in each pass
}


def teach(
    folder: str,
    name: str,
    photos: Sequence[ImageLike],
    camera: int | str | None,
    seconds: float,
    roi: Roi | None,
    dry_run: bool,
    loading: LoadSettings,
    creating: Mapping[str, Any],
    *,
    keep_photos: bool | None = None,
    reject_rate: float | None = None,
    empty: bool | None = None,
    use_boxes: bool = True,
    inspect: bool | None = None,
    defective: bool = False,
) -> TeachReport:
    """`creating` holds the backbone and size of a new model. `Model.teach` describes the keywords."""
    clean_name(name)
    check_reject_rate(reject_rate)
    paths = [os.fspath(photo) for photo in photos if isinstance(photo, str | os.PathLike)]
    boxed = _boxes_of(name, paths) if use_boxes and not roi and len(paths) == len(photos) else []
    images: Sequence[Any] = boxed or expand_folders(photos)
    view = None
    store = Store(folder)
    source = None if camera is None else open_source(camera, StreamSettings.fps)
    with ExitStack() as stack:
        if not store.exists():
            store.check_vacant()
            if defective or (inspect and empty):
                raise EdgeCilError(f"{folder} is not a model yet; create it from good parts, with --inspect alone")
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if dry_run else folder
            if boxed:
                check_photos(boxed)
                creating = box_options(creating)
            elif inspect:
                refuse_mixed_grades(images)
                creating = inspection_options(creating)
            trainer = _trainer(
                folder, creating, f"{store.folder} is not a model, and to create one", False if dry_run else keep_photos
            )
            for _ in decode_photos(() if boxed else images, trainer.network.preprocessing, roi=roi):
                pass  # a bad photo must not leave an empty model behind
            log.info("%s is a new model", "this" if dry_run else folder)
            trainer.create()
        elif not creating.items() <= _settings_of(store.manifest().network).items():
            _trainer(folder, creating, f"{folder} has its backbone, and to compare another")  # it refuses a change
        model = stack.enter_context(Model(folder, loading))
        if source:
            if not roi and (region := kept_region(store, source)):
                roi = astuple(region)
            entry = model.editor.read().find(name)
            in_detail = bool(entry and "inspect" in entry.marks) if inspect is None else inspect
            (images, view), roi = film(source, seconds, roi, model.snapshot.preprocessing, in_detail), None
        return model.teach(
            name,
            images,
            dry_run,
            keep_photos,
            reject_rate,
            roi=roi,
            empty=empty,
            inspect=inspect,
            defective=defective,
            view=view,
        )


def inspection_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a new model that is to inspect. What the user gave wins."""
    suits = options.get("backbone", INSPECTION_BACKBONE["backbone"]) == INSPECTION_BACKBONE["backbone"]
    return {**(INSPECTION_BACKBONE if suits else {}), **options}


def _settings_of(network: Network) -> dict[str, Any]:
    return {"backbone": network.backbone.name, "size": network.preprocessing.size}


def _boxes_of(name: str, paths: Sequence[str]) -> list[BoxedPhoto]:
    """Return the class's boxes in these folders and files, or in the files beside these photos."""
    photos = [Path(path) for path in paths if is_image_name(os.path.basename(path)) and os.path.isfile(path)]
    sets = {path: read_boxes(path) for path in paths if Path(path) not in photos}
    try:
        beside = boxes_beside(photos)
    except EdgeCilError as error:
        raise EdgeCilError(f"{error}; to teach the photos whole, give --no-boxes") from error
    if not any(name_key(label) == name_key(name) for one in beside for label, _ in one.boxes):
        beside = []  # the files describe something else
    if not (boxed := [*beside, *(one for own in sets.values() for one in own)]):
        return []
    covered = {one.image for one in beside}
    plain = [path for path, own in sets.items() if not own] + [
        one for one in photos if Path(os.path.abspath(one)) not in covered
    ]
    if plain:
        raise EdgeCilError(f"{plain[0]} has no boxes, but other photos do; teach it separately, or give --no-boxes")
    log.info("teaching from the boxes that come with these photos; to teach the photos whole, give --no-boxes")
    return of_class(boxed, name)


def _trainer(folder: str, creating: Mapping[str, Any], purpose: str, keep_photos: bool | None = None) -> Any:
    try:
        training = require("edge_cil.training.train", "train")
    except EdgeCilError as error:
        raise EdgeCilError(f"{purpose} {error}") from error
    return training.Trainer(folder, creating, keep_photos=keep_photos)
