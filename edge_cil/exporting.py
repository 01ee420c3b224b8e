"""`export`: choose real photos to calibrate and check on, and export for each target."""

import logging
import os
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from edge_cil.data.dataset import Dataset, read_dataset
from edge_cil.settings import PathLike
from edge_cil_export.settings import SAMPLES, ExportSettings
from edge_cil_runtime.backends import is_installed, open_proven
from edge_cil_runtime.backends.base import EngineFailed, Graph
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.loaded import open_editor
from edge_cil_runtime.model.exports import Export, publish_export, read_exports
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.corrections import admit
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.transfer import check_nothing_is_lost, install

if TYPE_CHECKING:
    from edge_cil_export.exporter import Exporter, Sample

log = logging.getLogger("edge_cil")


def export(
    folder: PathLike,
    data: PathLike | None,
    out: PathLike | None,
    settings: ExportSettings,
    with_photos: bool,
    replace: bool,
) -> list[Export]:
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
    if destination is store and (with_photos or replace):
        raise EdgeCilError(f"{'--with-photos' if with_photos else '--replace'} needs --out, with another folder")
    if destination is not store and not replace:
        check_nothing_is_lost(store, destination)
    own = choose_samples(Draft(store, manifest), manifest.network.preprocessing)
    samples = load_samples(read_dataset(data, "train"), manifest.network.preprocessing) if data else own
    existing = read_exports(store, manifest.network)
    portable = existing.get("tensorrt")
    layernorm = settings.layernorm or (portable.layernorm if portable else "refit")
    if (
        portable
        and destination is store
        and _needs_only_its_engine(portable, settings, bool(samples and (data or manifest.sources)))
    ):
        graph = Graph(manifest.network, portable, store.exports, store.cache).with_layernorm(layernorm)
        open_proven(graph, store.get(manifest.network.backbone.norms)["norms"], retry=True).close()
        if graph.export != portable:
            publish_export(store, graph.export, store.exports)
        return [graph.export]
    exporter, exports, failures = open_exporter(store, samples, [*own, *samples] if data else own), [], []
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
    ranked = exporter.rank_cpu_exports(destination) if any(one.target != "tensorrt" for one in exports) else {}
    if destination is not store:
        _copy_model(store, destination, with_photos, replace)
    _update_taught_photos(destination)
    return [ranked.get(one.target, one) for one in exports]


def recheck_exports(folder: PathLike, dataset: Dataset | None) -> None:
    """After training, check each graph on the new images and adapters, and export again any that now fails."""
    store = Store(folder)
    manifest = store.manifest()
    exports = read_exports(store, manifest.network)
    checkable = [one for target, one in exports.items() if target == "tensorrt" or is_installed(target)]
    if not checkable:
        return
    own = choose_samples(Draft(store, manifest), manifest.network.preprocessing)
    exporter = open_exporter(store, load_samples(dataset, manifest.network.preprocessing) if dataset else own, own)
    replaced = False
    for one in checkable:
        try:
            checked = exporter.check(Graph(manifest.network, one, store.exports, store.cache))
        except EngineFailed as failure:
            log.warning("%s no longer passes its check: %s", one.label, failure)
            open_exporter(store, own).export(one.target, "auto", one.layernorm, store)
            replaced = True
            continue
        if checked.bias != one.bias:  # it now covers the new classes too
            publish_export(store, one.model_copy(update={"bias": checked.bias}), store.exports)
    if replaced:
        exporter.rank_cpu_exports(store)
    _update_taught_photos(store)


def _update_taught_photos(store: Store) -> None:
    """An embedding from an earlier int8 export has that export's error, which would count against its class."""
    with open_editor(store.folder) as editor:
        editor.update_embeddings()


def _needs_only_its_engine(portable: Export, settings: ExportSettings, has_data: bool) -> bool:
    """A device keeps the graph that it was given. Only a workstation, with torch and the data, writes a new one."""
    wanted = settings.target in ("auto", "tensorrt") and settings.precision in ("auto", portable.precision)
    return wanted and (not is_installed("torch") or (is_installed("tensorrt") and not has_data))


def open_exporter(store: Store, samples: Sequence["Sample"], typical: Sequence["Sample"] = ()) -> "Exporter":
    return require("edge_cil_export.exporter", "train").Exporter(store, samples, typical)


def _targets(settings: ExportSettings) -> list[str]:
    from edge_cil_export.targets import TARGETS

    if settings.target != "auto":
        return [settings.target]
    offering = [name for name, target in TARGETS.items() if settings.precision in ("auto", *target.precisions)]
    return [name for name in offering if is_installed(name)] or offering[:1]


def kept_images(draft: Draft) -> dict[str, Sequence[Path]]:
    """Return the files of each class's kept photos."""
    kept, path = draft.kept_ids(), draft.store.kept.path
    return {one.name: list(map(path, sorted(kept.intersection(one.photos)))) for one in draft.log.all_classes()}


def choose_samples(draft: Draft, preprocessing: Preprocessing) -> list["Sample"]:
    """Choose among the kept photos. For a class that has none, use the training images if they are still there."""
    images = kept_images(draft)
    for source in () if all(images.values()) else draft.manifest.sources:
        with suppress(EdgeCilError):  # it has been moved or deleted
            for folder, paths in read_dataset(source, "train").items():
                if (name := admit(draft.log, folder, ()).name) in images:  # it may be renamed or forgotten
                    images[name] = images[name] or paths
    samples = []
    for name, path in choose_images(images):
        try:
            samples.append((name, load_pixels(path, preprocessing)))
        except EdgeCilError as error:
            log.warning("%s; the export goes on without this photo", error)
    return samples


def load_samples(
    dataset: Mapping[str, Sequence[Path]], preprocessing: Preprocessing, most: int = SAMPLES
) -> list["Sample"]:
    return [(name, load_pixels(path, preprocessing)) for name, path in choose_images(dataset, most)]


def choose_images(dataset: Mapping[str, Sequence[Path]], most: int = SAMPLES) -> list[tuple[str, Path]]:
    """Take images from all classes in turn. Every run makes the same choice."""
    chooser = random.Random(0)
    classes = [
        [(name, path) for path in chooser.sample(paths, min(len(paths), most))] for name, paths in dataset.items()
    ]
    chooser.shuffle(classes)
    chosen = list(islice(filter(None, chain.from_iterable(zip_longest(*classes))), most))
    chooser.shuffle(chosen)
    return chosen


def _copy_model(store: Store, destination: Store, with_photos: bool, replace: bool) -> None:
    with open_editor(store.folder) as source, destination.locked():
        install(source, destination, "export", with_photos, replace)
        if store.regions.exists() and not destination.regions.exists():
            write_atomically(destination.regions, store.regions.read_bytes())
