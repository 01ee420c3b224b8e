"""`backbones`: try a few backbones on a user's own photos, and recommend one."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_cil.console import progress
from edge_cil.data.dataset import read_dataset
from edge_cil.exporting import choose_images, kept_images, load_samples, open_exporter
from edge_cil.settings import PathLike
from edge_cil.training.settings import DEFAULT_BACKBONE, DEFAULT_SIZE
from edge_cil_export.timing import best_pass_ms
from edge_cil_runtime.backends.base import Graph
from edge_cil_runtime.classify.fitting import fit_head
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.intake import BATCH
from edge_cil_runtime.threads import batched

log = logging.getLogger("edge_cil")

SHORT_LIST = (
    ("mobilenetv4_conv_small.e2400_r224_in1k", 224),
    (DEFAULT_BACKBONE, 96),
    (DEFAULT_BACKBONE, DEFAULT_SIZE),
    ("vit_small_patch16_224.augreg_in21k", 224),
)
MAX_PHOTOS = 1500  # more would take longer, and hardly change the ranking
EXPORT_PHOTOS = 24
TOLERANCE = 0.5  # the points of accuracy that a faster backbone may lose


@dataclass(frozen=True)
class BackboneScore:
    """How one backbone does on some photos.

    Example:
        >>> [(one.backbone, one.size) for one in edge_cil.backbones("shop") if one.recommended]
        [('convnext_tiny.fb_in22k', 192)]
    """

    backbone: str
    size: int  # of its input, in pixels
    accuracy: float  # in %, by cross-validation
    latency_ms: float  # of its fastest pass on this machine
    engine: str
    megabytes: float  # of the exported graph
    tunable: bool  # whether it has adapters and the LayerNorm step
    recommended: bool = False


def compare(photos: PathLike, candidates: Sequence[tuple[str, int | None]] = ()) -> list[BackboneScore]:
    """Score each candidate, and recommend the fastest that is about as accurate as the best."""
    classes: dict[str, list[Path]] = {}
    available = _read_classes(photos)
    for name, path in choose_images(available, max(MAX_PHOTOS, 3 * len(available))):
        classes.setdefault(name, []).append(path)
    if sum(len(paths) > 1 for paths in classes.values()) < 2:
        raise EdgeCilError(f"backbones are compared on at least two classes of two photos, and {photos} has fewer")
    trainer, stores = require("edge_cil.training.train", "train").Trainer, []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, size) in enumerate(candidates or SHORT_LIST):
            store = Store(Path(folder, str(number)))
            try:
                trainer(store.folder, {"backbone": name, "size": size}, keep_photos=False).create()
                stores.append((name, store))
            except EdgeCilError as error:
                if candidates:
                    raise
                log.warning("%s; going on without it", error)
        if not stores:
            raise EdgeCilError("none of the backbones could be loaded")
        scores = _score_all(stores, classes)
    best = recommend(scores)
    return [replace(one, recommended=one is best) for one in scores]


def recommend(scores: Sequence[BackboneScore]) -> BackboneScore:
    enough = max(one.accuracy for one in scores) - TOLERANCE
    return min((one for one in scores if one.accuracy >= enough), key=lambda one: one.latency_ms)


def _read_classes(photos: PathLike) -> Mapping[str, Sequence[Path]]:
    store = Store(photos)
    if not (os.path.isdir(photos) and store.exists()):
        return read_dataset(photos, "train")
    draft = Draft(store, store.manifest())
    if not draft.kept_ids():
        raise EdgeCilError(f"{photos} keeps no photos; give the folder of its training images instead")
    return kept_images(draft)


def _score_all(stores: Sequence[tuple[str, Store]], classes: Mapping[str, Sequence[Path]]) -> list[BackboneScore]:
    """Score each backbone on the engine that a device would use, so that the accuracy is that of its precision."""
    graphs, norms, accuracies = [], [], []
    for name, store in stores:
        network = store.manifest().network
        exporter = open_exporter(store, load_samples(classes, network.preprocessing, EXPORT_PHOTOS))
        export = exporter.export("onnxruntime", "auto", "input", store)
        graphs.append(Graph(network, export, store.exports, store.cache))
        norms.append(exporter.classifier.norms)
        accuracies.append(_accuracy(name, store, classes))
    times = best_pass_ms(graphs, norms)
    return [
        BackboneScore(
            backbone=name,
            size=graph.network.preprocessing.size,
            accuracy=round(accuracy, 1),
            latency_ms=round(pass_ms, 1),
            engine=graph.export.label,
            megabytes=round(graph.path(".onnx").stat().st_size / 1e6, 1),
            tunable=graph.network.backbone.is_tunable,
        )
        for (name, _), graph, accuracy, pass_ms in zip(stores, graphs, accuracies, times, strict=True)
    ]


def _accuracy(name: str, store: Store, classes: Mapping[str, Sequence[Path]]) -> float:
    preprocessing, embedded = store.manifest().network.preprocessing, []
    paths = [path for own in classes.values() for path in own]
    with Model(store.folder, LoadSettings()) as model, progress(f"{name} at {preprocessing.size}", len(paths)) as bar:
        for batch in batched(paths, BATCH):
            embedded.append(model.snapshot.embed([load_pixels(path, preprocessing) for path in batch]))
            bar(len(batch))
    ends = np.cumsum([len(own) for own in classes.values()])
    fit = fit_head(np.split(np.concatenate(embedded), ends[:-1]), whiten=True)
    return 100 - 100 * fit.mistakes() / int((fit.folds >= 0).sum())
