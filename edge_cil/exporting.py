"""`export`: find real images to check on, and export for each target."""

import logging
import os
import random
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain, islice, zip_longest

from edge_cil.data.dataset import Dataset, read_dataset
from edge_cil_export.exporter import SAMPLES, Exporter, Sample
from edge_cil_export.settings import ExportSettings
from edge_cil_export.targets import TARGETS
from edge_cil_runtime.backends import is_installed, open_graph
from edge_cil_runtime.backends.base import Graph
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, read_exports
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Store

log = logging.getLogger("edge_cil")

PathLike = str | os.PathLike[str]


def export(folder: PathLike, data: PathLike | None, out: PathLike | None, settings: ExportSettings) -> list[Export]:
    store = Store(folder)
    manifest = store.manifest()
    destination = store if out is None or os.path.realpath(out) == os.path.realpath(folder) else Store(out)
    if not destination.exists():
        destination.check_vacant()
    exporter = Exporter(store, _samples([read_dataset(data, "train")] if data else _training_sets(manifest), manifest))
    targets: list[str] = [settings.target]
    if settings.target == "auto":
        offering = [name for name, target in TARGETS.items() if settings.precision in ("auto", *target.precisions)]
        targets = [name for name in offering if is_installed(name)] or offering[:1]
    exports, failures = [], []
    for target in targets:
        try:
            exports.append(exporter.export(target, settings.precision, destination))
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
    exports = [one for one in read_exports(store, manifest.network).values() if is_installed(one.target)]
    if not exports:
        return
    exporter = Exporter(store, _samples([dataset], manifest))
    for one in exports:
        with closing(open_graph(Graph(manifest.network, one, store.exports, store.cache))) as backend:
            agreement = exporter.check(backend)
        log.info("%s %s on the new images: %s", one.target, one.precision, agreement)
        if not agreement.passed:
            Exporter(store, _samples(_training_sets(manifest), manifest)).export(one.target, "auto", store)


def _training_sets(manifest: Manifest) -> list[Dataset]:
    datasets = []
    for source in manifest.sources:
        with suppress(EdgeCilError):  # moved or deleted since
            datasets.append(read_dataset(source, "train"))
    return datasets


def _samples(datasets: Iterable[Dataset], manifest: Manifest) -> list[Sample]:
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
