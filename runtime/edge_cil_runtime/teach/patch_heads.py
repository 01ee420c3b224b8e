"""Fitting the heads that work on patch features. Each is fitted again only when what it depends on has changed."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from edge_cil_runtime.detect.detector import DETECTOR
from edge_cil_runtime.detect.fitting import Scene, fit_detector
from edge_cil_runtime.detect.grid import dequantise
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.manifest import Fitted, Manifest, digest_of
from edge_cil_runtime.model.photos import as_keys
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.teach.heads import Stage, blas_threads
from edge_cil_runtime.teach.inspected import plan_inspectors

log = logging.getLogger("edge_cil")

Read = Callable[[str], Arrays]  # by digest
Plan = tuple[object, Callable[[], Arrays]]  # all that a head depends on, and the function that fits it


def fit_patch_heads(manifest: Manifest, changes: ChangeLog, stage: Stage, read: Read) -> Manifest:
    """Return the manifest with only the patch features that the log needs, and with the heads that fit them."""
    needed = changes.patch_ids(manifest.patches)
    patches = {id_: digest for id_, digest in manifest.patches.items() if id_ in needed}
    try:
        fitted = _fit_all(manifest, changes, patches, stage, read)
    except EdgeCilError as damage:  # one damaged file must not block every change
        log.warning("%s. That photo is left out; to repair it, run rebuild, or teach it again", damage)
        patches = {id_: digest for id_, digest in patches.items() if _is_readable(digest, read)}
        fitted = _fit_all(manifest, changes, patches, stage, read)
    return manifest.model_copy(update={"patches": patches, "fitted": fitted})


def _fit_all(
    manifest: Manifest, changes: ChangeLog, patches: Mapping[str, str], stage: Stage, read: Read
) -> dict[str, Fitted]:
    fitted = {}
    plans = _plan_detector(manifest, changes, patches, read) | plan_inspectors(manifest, changes, patches, read)
    for name, (inputs, fit) in plans.items():
        fitted_on, before = digest_of(repr(inputs).encode()), manifest.fitted.get(name)
        if before and before.fitted_on == fitted_on:
            fitted[name] = before
        else:
            with blas_threads(1):
                fitted[name] = Fitted(blob=stage(fit()), fitted_on=fitted_on)
    return fitted


def _plan_detector(manifest: Manifest, changes: ChangeLog, patches: Mapping[str, str], read: Read) -> dict[str, Plan]:
    boxes = defaultdict(list)  # by scene
    for entry in manifest.classes:
        logged = changes.find(entry.name)
        for cutout in logged.cutouts.values() if logged else ():
            if cutout.scene in patches:
                boxes[cutout.scene].append((cutout.box, entry.id))
    if not boxes:
        return {}
    blank = {scene for scene, record in changes.scenes().items() if record.blank and scene in patches}
    inputs = [(patches[scene], sorted(boxes[scene])) for scene in sorted(blank.union(boxes))]

    def fit() -> Arrays:
        classes = sorted({id_ for _, own in inputs for _, id_ in own})
        scenes = [
            Scene(
                partial(lambda digest: dequantise(read(digest)), digest),
                np.reshape([box for box, _ in own], (-1, 4)),
                np.array([classes.index(id_) for _, id_ in own], int),
            )
            for digest, own in inputs
        ]
        return vars(fit_detector(scenes, as_keys(classes)))

    return {DETECTOR: (inputs, fit)}


def _is_readable(digest: str, read: Read) -> bool:
    try:
        return bool(read(digest))
    except EdgeCilError:
        return False
