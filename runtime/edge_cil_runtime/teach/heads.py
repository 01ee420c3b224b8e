"""Fitting all of a model's heads to its classes."""

from collections.abc import Callable, Sequence

import numpy as np

from edge_cil_runtime.classify.classifier import LOSS_RATIO, pack_head
from edge_cil_runtime.classify.fitting import Fit, fit_head
from edge_cil_runtime.classify.looks import fit_looks
from edge_cil_runtime.classify.ranpac import fit_ranpac_head
from edge_cil_runtime.classify.unknowns import fit_unknowns
from edge_cil_runtime.model.manifest import ClassEntry, Manifest, Task, digest_of
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.threads import blas_threads

Stage = Callable[[Arrays], str]  # takes a blob, and returns its digest
Read = Callable[[str], Arrays]  # does the reverse


def fit_heads(
    manifest: Manifest, photos: Sequence[Photos], background: np.ndarray, stage: Stage, read: Read
) -> tuple[Fit | None, str | None, tuple[Task, ...]]:
    """Return the first pass's fit, its head's digest, and the tasks. `photos` are those of the manifest's classes."""
    if not photos:
        return None, None, ()
    # One thread gives the same result in every process, and leaves the other cores to a running camera.
    # RanPAC's matrices are too large for that.
    with blas_threads(None if manifest.method == "ranpac" else 1):
        raw = [one.raw for one in photos]
        fit = fit_ranpac_head(raw) if manifest.method == "ranpac" else fit_head(raw, manifest.method == "cascade")
        # The mean patch mostly shows the scene, which an unknown thing shares with the known ones.
        unknowns = fit_unknowns(fit, background[:, : manifest.network.backbone.width], manifest.reject_rate)
        looks = fit_looks(np.concatenate([one.looks for one in photos]), fit.labels)
        head = stage(pack_head(fit.head, unknowns=unknowns, looks=looks))
        return fit, head, _fit_tasks(manifest, photos, stage, read)


def _fit_tasks(manifest: Manifest, photos: Sequence[Photos], stage: Stage, read: Read) -> tuple[Task, ...]:
    """A task with no classes left is dropped, and its adapter with it."""
    before = {task.adapter: task for task in manifest.tasks}
    members: dict[str, dict[ClassEntry, Photos]] = {adapter: {} for adapter in before}
    for entry, own in zip(manifest.classes, photos, strict=True):
        if entry.adapter:
            members.setdefault(entry.adapter, {})[entry] = own
    tasks = []
    for adapter, group in members.items():
        task, fitted_on = before.get(adapter), digest_of("".join(entry.photos for entry in group).encode())
        if group and task and task.fitted_on == fitted_on:
            tasks.append(task)
        elif group:
            classes = [one.adapted[one.has_adapted] for one in group.values()]
            head = fit_head(classes, manifest.method == "cascade", first_pass=False).head
            helps = task.helps if task else bool(read(adapter).get(LOSS_RATIO, 1) < 1)  # as judged in training
            tasks.append(Task(adapter=adapter, head=stage(head.to_arrays()), fitted_on=fitted_on, helps=helps))
    return tuple(tasks)
