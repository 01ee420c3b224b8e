"""`teach`: from photos or a few seconds of camera, into a model that may not exist yet."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from edge_cil_runtime.classify.preprocess import compact
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.images import ImageLike, expand_folders, open_image
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.names import clean_name
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.stream.loop import Roi
from edge_cil_runtime.stream.uncertain import seen_picture
from edge_cil_runtime.teach.burst import best_frames
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")


def teach(
    folder: str,
    name: str,
    photos: Sequence[ImageLike],
    camera: str | None,
    seconds: float,
    roi: Roi | None,
    dry_run: bool,
    loading: LoadSettings,
    creating: Mapping[str, Any],
) -> TeachReport:
    clean_name(name)
    photos = expand_folders(photos)
    if roi and camera is None:
        raise EdgeCilError("--roi is for --camera; crop photos before teaching them")
    with ExitStack() as stack:
        if not Store(folder).exists():
            for photo in photos:  # a bad one must not leave an empty model behind
                open_image(photo, enough=1)
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if dry_run else folder
            require("edge_cil.training.train", "train").Trainer(folder, creating).create()
            log.info("%s is a new model", "this" if dry_run else folder)
        model = stack.enter_context(Model(folder, loading))
        return model.teach(name, photos if camera is None else _film(model, camera, seconds, roi), dry_run)


def _film(model: Model, camera: str, seconds: float, roi: Roi | None) -> list[np.ndarray]:
    stream = model.stream(int(camera) if camera.isdecimal() else camera, roi, adapt="off", reuse=False)
    stream.parallel = False
    log.info("filming for %g seconds: turn and move the object", seconds)
    preprocessing, burst = model.classifier.manifest.network.preprocessing, []
    for shot, _ in stream.results():
        burst.append(compact(seen_picture(shot), preprocessing))
        if shot.frame.time >= seconds:
            stream.stop()
    return best_frames(burst)
