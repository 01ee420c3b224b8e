"""An inspected product's references, the fit of its inspector, and the report on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.inspecting import Read, head_name, levels_of, load_inspector, reference_ids
from edge_cil_runtime.inspection.alignment import Aligner, Picture, first_pose, pose_of
from edge_cil_runtime.inspection.inspector import fit_inspector, is_reference
from edge_cil_runtime.inspection.window import LARGE_SIDES
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.kept import LONGEST_ASPECT, shrink, to_jpeg
from edge_cil_runtime.model.log_index import LoggedClass
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.photos import as_keys
from edge_cil_runtime.model.references import MAX_GOOD, references
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.report import InspectionReport, SuspectPhoto
from edge_cil_runtime.threads import blas_threads

BATCH = 16  # photos in memory at once; the first batch of a new product sets its pose
KEPT_LENGTH = LARGE_SIDES[-1] + 12  # a kept photo must be long enough to get the same tiles in a rebuild
EXAMINED = 256  # photos of one lesson that are checked for defects, beside the references
SUSPECT, MOST_SUSPECTS = 1.05, 10  # the held-out anomaly score of a good photo that is named, and how many are


def detailed(image: Image.Image) -> Image.Image:
    """Shrink a photo to the most detail that inspection uses."""
    return shrink(image, _detailed_side(image))


def _detailed_side(image: Image.Image) -> int:
    return math.ceil(KEPT_LENGTH * max(min(image.size) / max(image.size), 1 / LONGEST_ASPECT))


@dataclass
class References:
    """Makes the references of one product's photos. The dictionaries are by photo id."""

    snapshot: Snapshot
    poses: list[Arrays]  # of the good photos so far
    arrays: dict[str, Arrays] = field(default_factory=dict)
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)  # those that the same passes gave
    jpegs: dict[str, bytes] = field(default_factory=dict)  # of the photos that must be kept in more detail

    def add(self, photos: Sequence[tuple[str, Image.Image]], defective: bool, keep: bool = False) -> None:
        network, planned = self.snapshot.manifest.network, []
        pictures = [Picture.of(image, network.preprocessing.size) for _, image in photos]
        self.poses = self.poses or [first_pose(pictures)]
        aligner = Aligner(self.poses)
        for (id_, image), picture in zip(photos, pictures, strict=True):
            windows = aligner.windows(picture)
            views = [picture.view(window) for window in windows]
            pose = pose_of(views[0], windows[0], aligner.grid)
            if not defective and len(self.poses) <= MAX_GOOD:
                self.poses.append(pose)
                aligner = Aligner(self.poses)
            if keep and any(view is not picture.pixels for view in views):
                self.jpegs[id_] = to_jpeg(image, _detailed_side(image))
            if self._is_wanted(id_):
                planned.append((id_, pose, views, views[0] is picture.pixels and not network.preprocessing.crop))
        encoded = iter(self.snapshot.encode([view for _, _, views, _ in planned for view in views]))
        for id_, pose, views, is_first_pass in planned:
            features = [next(encoded) for _ in views]
            self.arrays[id_] = {**pose, "levels": levels_of([one["patches"] for one in features], network)}
            if is_first_pass:
                self.embeddings[id_] = features[0]["embedding"]

    def _is_wanted(self, id_: str) -> bool:
        """Of a very large lesson, only the lowest ids can become references."""
        return len(self.arrays) < EXAMINED or id_ < sorted(self.arrays)[MAX_GOOD]


def poses_of(manifest: Manifest, logged: LoggedClass | None, read: Read) -> list[Arrays]:
    """Return a product's good references. A damaged one is left out, so that teaching can repair it."""
    poses = []
    for id_ in references(logged.photos, False, manifest.patches) if logged else ():
        with suppress(EdgeCilError):
            poses.append(read(manifest.patches[id_]))
    return list(filter(is_reference, poses))


def plan_inspectors(
    manifest: Manifest, changes: ChangeLog, patches: Mapping[str, str], read: Read
) -> dict[str, tuple[object, Callable[[], Arrays]]]:
    """Return all that each inspector depends on, and the function that fits it."""

    def fit(good: Sequence[str], defective: Sequence[str]) -> Arrays:
        usable, defects = (
            {id_: arrays for id_ in ids if is_reference(arrays := read(patches[id_]))} for ids in (good, defective)
        )
        fitted = fit_inspector(list(usable.values()), list(defects.values())) if usable else {}
        return {**fitted, "references": as_keys(usable)}

    plans: dict[str, tuple[object, Callable[[], Arrays]]] = {}
    for entry in manifest.classes:
        if "inspect" in entry.marks and (logged := changes.find(entry.name)):
            chosen = [references(logged.photos, defective, patches) for defective in (False, True)]
            if chosen[0]:
                plans[head_name(entry)] = (
                    [[(id_, patches[id_]) for id_ in ids] for ids in chosen],
                    partial(fit, *chosen),
                )
    return plans


def report_on(
    manifest: Manifest, logged: LoggedClass, read: Read, taught: Mapping[str, Arrays] = {}
) -> InspectionReport:
    """`taught` has the features of the photos that were just taught, so that those are checked for defects too."""
    entry = next(one for one in manifest.classes if one.name == logged.name)
    good = {id_ for id_, record in logged.photos.items() if not record.defective}
    defective = len(logged.photos) - len(good)
    if not (inspector := load_inspector(manifest, entry, read)):
        return InspectionReport(len(good), 0, None, defective, None, [])
    ids = reference_ids(read(manifest.fitted[head_name(entry)].blob))
    scores = dict(zip(ids, inspector.held_out_scores.tolist(), strict=True))
    with blas_threads(1):
        scores |= {id_: inspector.score(taught[id_]["levels"]) for id_ in sorted(good & taught.keys() - set(ids))}
    suspects = sorted((id_ for id_ in scores if scores[id_] > SUSPECT), key=lambda id_: -scores[id_])[:MOST_SUSPECTS]
    caught = inspector.defect_scores > 1
    return InspectionReport(
        good=len(good),
        references=len(ids),
        good_rejected=round(100 * inspector.reject_rate, 1),
        defective=defective,
        defects_caught=round(100 * float(caught.mean()), 1) if len(caught) else None,
        suspects=[SuspectPhoto(id_, logged.photos[id_].source, None) for id_ in suspects],
    )
