"""`rebuild`: embed a model's kept photos again, on its own backbone or on another."""

import logging
import os
from typing import Any

from edge_cil.box_training import box_options
from edge_cil.console import progress
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.loaded import open_editor
from edge_cil_runtime.model.exports import publish_export, read_exports
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.model.scratch import scratch_folder
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.intake import embed_jpegs
from edge_cil_runtime.teach.patches import patches_for
from edge_cil_runtime.teach.report import counted
from edge_cil_runtime.teach.transfer import install

log = logging.getLogger("edge_cil")


def rebuild(folder: str | os.PathLike[str], backbone: str | None, skip_missing: bool, size: int | None) -> Manifest:
    if size and not backbone:
        raise EdgeCilError("--size needs --backbone too")
    with open_editor(folder) as editor:
        old = editor.read()
        if backbone is None or (backbone == old.manifest.network.backbone.name and not size):
            return editor.embed_again()
        _check_photos_are_kept(old, skip_missing)
        # The new model is completed elsewhere, so a running camera switches once, to a model that is ready.
        with scratch_folder(editor.store.folder) as temporary:
            options = {**_options(old.manifest), "backbone": backbone} | ({"size": size} if size else {})
            trainer = require("edge_cil.training.train", "train").Trainer(
                temporary, box_options(options) if old.log.boxed_scenes() else options, keep_photos=False
            )
            if trainer.network == old.manifest.network:
                return editor.embed_again()
            trainer.create()
            with open_editor(temporary) as new:
                _learn_photos(old, new)
                _export_like(old, new.store)
                manifest = install(new, editor.store, f"rebuild on {trainer.network.backbone.name}")
        if old.manifest.tasks or old.manifest.first_adapter:
            command = old.store.command("train")
            log.info("the adapters fitted the old backbone only; to train new ones where they help, run: %s", command)
        return manifest


def _check_photos_are_kept(old: Draft, skip_missing: bool) -> None:
    kept = {id_ for id_ in old.kept_ids() if old.store.kept.read(id_)}
    if old.entries() and not kept:
        command = old.store.command("train", "DATA", "--keep-photos")
        raise EdgeCilError(f"{old.store.folder} keeps no photos to rebuild from; to give it its photos, run: {command}")
    missing = {one.name: count for one in old.log.all_classes() if (count := len(one.photos.keys() - kept))}
    if missing and not skip_missing:
        raise EdgeCilError(
            f"{counted(sum(missing.values()), 'photo is', 'photos are')} not kept, in {name_some(list(missing))}; "
            "train or teach them again with --keep-photos, or give --skip-missing to rebuild without them"
        )


def _options(manifest: Manifest) -> dict[str, Any]:
    network = manifest.network
    return {
        "method": manifest.method,
        "tuning": network.tuning,
        "rank": network.rank,
        "preprocessing": "papers" if network.preprocessing.crop else "whole",
    }


def _learn_photos(old: Draft, new: Editor) -> None:
    ids = sorted(old.kept_ids() & old.log.records().class_photo_ids())
    with progress("embedding", len(ids)) as advance:

        def read(id_: str) -> bytes | None:
            advance(1)
            return old.store.kept.read(id_)

        features = embed_jpegs(ids, read, new.snapshot())
    with new.write() as draft:
        draft.receive(old.log.records(), features)
        draft.add_patches(patches_for(draft, draft.missing_patches(), old.store.kept.read, new.snapshot))
        draft.configure(reject_rate=old.manifest.reject_rate)
        draft.commit("rebuild")


def _export_like(old: Draft, new: Store) -> None:
    """Export the new network for each engine that the old one had. The old exports stay, for undo."""
    if not (exports := read_exports(old.store, old.manifest.network)):
        return
    exporting = require("edge_cil.exporting", "train")
    exporter = exporting.open_exporter(new, exporting.choose_samples(old, new.manifest().network.preprocessing))
    made = []
    for target, export in exports.items():
        if target == "tensorrt" or is_installed(target):
            precision = "fp32" if export.precision == "fp32" else "auto"
            made.append(exporter.export(target, precision, export.layernorm, new))
        else:
            log.warning("%s is not installed here, so the rebuilt model is not exported for it", target)
    ranked = exporter.rank_cpu_exports(new)
    for export in made:
        publish_export(old.store, ranked.get(export.target, export), new.exports)
