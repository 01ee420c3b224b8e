"""`export`: find real images to check on, and export for each target."""

import logging
import os
import random
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

from edge_cil.data.dataset import Dataset, read_dataset
from edge_cil.settings import PathLike
from edge_cil_export.settings import SAMPLES, ExportSettings
from edge_cil_runtime.backends import is_installed, open_proven
from edge_cil_runtime.backends.base import EngineFailed, Graph
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.exports import Export, publish_export, read_exports
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Store

if TYPE_CHECKING:
    from edge_cil_export.exporter import Exporter, Sample

log = logging.getLogger("edge_cil")


def export(folder: PathLike, data: PathLike | None, out: PathLike | None, settings: ExportSettings) -> list[Export]:
    store = Store(folder)
    manifest = store.manifest()
    if manifest.network.tuning != "adapter":
        raise EdgeCilError(
            f"{folder} is tuned by {manifest.network.tuning}, which runs on torch only; only adapters can be exported"
        )
    if (settings.target, settings.precision) == ("tensorrt", "int8"):
        raise EdgeCilError("int8 is not offered on tensorrt, where it has not been measured; choose fp16 or fp32")
    destination = store if out is None or os.path.realpath(out) == os.path.realpath(folder) else Store(out)
    if not destination.exists():
        destination.check_vacant()
    samples = _samples([read_dataset(data, "train")] if data else _training_sets(manifest), manifest)
    existing = read_exports(store, manifest.network)
    portable = existing.get("tensorrt")
    layernorm = settings.layernorm or (portable.layernorm if portable else "refit")
    if portable and destination is store and _needs_only_its_engine(portable, settings, bool(samples)):
        graph = Graph(manifest.network, portable, store.exports, store.cache).with_layernorm(layernorm)
        open_proven(graph, store.get(manifest.network.backbone.norms)["norms"], retry=True).close()
        if graph.export != portable:
            publish_export(store, graph.export, store.exports)
        return [graph.export]
    exporter, exports, failures = _exporter(store, samples), [], []
    for target in _targets(settings):
        earlier = existing.get(target)
        if earlier and earlier.precision == "int8" and settings.precision == "auto" and not samples:
            log.warning("keeping %s: with no images to check on, a new export would be in float", earlier.label)
            publish_export(destination, earlier, store.exports)
            exports.append(earlier)
            continue
        try:
            exports.append(exporter.export(target, settings.precision, layernorm, destination))
        except EdgeCilError as error:
            failures.append(error)
    if not exports:
        raise failures[0]
    for failure in failures:
        log.warning("%s", failure)
    if destination is not store:
        _copy_model(store, manifest, destination)
    return exports


def recheck_exports(folder: PathLike, dataset: Dataset) -> None:
    """After training, check each graph on the new images and adapters. One that no longer passes is exported anew."""
    store = Store(folder)
    manifest = store.manifest()
    exports = read_exports(store, manifest.network)
    checkable = [one for target, one in exports.items() if target == "tensorrt" or is_installed(target)]
    if not checkable:
        return
    exporter = _exporter(store, _samples([dataset], manifest))
    for one in checkable:
        try:
            exporter.check(Graph(manifest.network, one, store.exports, store.cache))
        except EngineFailed as failure:
            log.warning("%s no longer passes its check: %s", one.label, failure)
            anew = _exporter(store, _samples(_training_sets(manifest), manifest))
            anew.export(one.target, "auto", one.layernorm, store)


def _needs_only_its_engine(portable: Export, settings: ExportSettings, has_images: bool) -> bool:
    """A device keeps the graph that it was given: without torch and real images, it could not check a new one."""
    wanted = settings.target in ("auto", "tensorrt") and settings.precision in ("auto", portable.precision)
    return wanted and (not is_installed("torch") or (is_installed("tensorrt") and not has_images))


def _exporter(store: Store, samples: list["Sample"]) -> "Exporter":
    return require("edge_cil_export.exporter", "train").Exporter(store, samples)


def _targets(settings: ExportSettings) -> list[str]:
    from edge_cil_export.targets import TARGETS

    if settings.target != "auto":
        return [settings.target]
    offering = [name for name, target in TARGETS.items() if settings.precision in ("auto", *target.precisions)]
    return [name for name in offering if is_installed(name)] or offering[:1]


def _training_sets(manifest: Manifest) -> list[Dataset]:
    datasets = []
    for source in manifest.sources:
        with suppress(EdgeCilError):  # moved or deleted since
            datasets.append(read_dataset(source, "train"))
    return datasets


def _samples(datasets: Iterable[Dataset], manifest: Manifest) -> list["Sample"]:
    """The same choice on every run, taken from all classes in turn."""
    chooser = random.Random(0)
    classes = [
        [(name, path) for path in chooser.sample(paths, min(len(paths), SAMPLES))]
        for dataset in datasets
        for name, paths in dataset.items()
    ]
    chooser.shuffle(classes)
    chosen = list(islice(filter(None, chain.from_iterable(zip_longest(*classes))), SAMPLES))
    chooser.shuffle(chosen)
    return [(name, load_pixels(path, manifest.network.preprocessing)) for name, path in chosen]


def _copy_model(store: Store, manifest: Manifest, destination: Store) -> None:
    """A model that was there stays in the history, where undo finds it."""
    with destination.locked():
        store.copy_blobs(manifest, destination)
        copy = manifest.model_copy(update={"sources": (), "pending": ()})
        destination.commit(copy, "export")
        if store.regions.exists() and not destination.regions.exists():
            write_atomically(destination.regions, store.regions.read_bytes())
