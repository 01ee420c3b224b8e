"""One revision's inspectors: which product a picture is inspected as, and what then becomes of its answer."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.inspection.alignment import Picture
from edge_cil_runtime.inspection.inspector import Inspector
from edge_cil_runtime.inspection.memory import to_levels
from edge_cil_runtime.inspection.verdict import Verdict
from edge_cil_runtime.model.manifest import ClassEntry, Manifest, Network
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.threads import blas_threads

log = logging.getLogger("edge_cil")

Read = Callable[[str], Arrays]  # by digest
Encode = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray] | None]  # to patch features; None if there is no time

_scoring = threading.Lock()


@dataclass(frozen=True)
class Seen:
    """A named picture that is still to be inspected."""

    answer: Answer
    picture: Picture
    patches: np.ndarray | None = None  # of `picture.pixels`, if the pass that named it gave them


def head_name(entry: ClassEntry) -> str:
    return f"inspector {entry.id}"


def blocks_of(network: Network) -> int:
    """Return how many blocks' features lie side by side in each patch."""
    return 1 if network.backbone.timm else len(network.patch_depths)


def levels_of(patches: Sequence[np.ndarray], network: Network) -> np.ndarray:
    return to_levels(np.stack(patches), blocks_of(network))


def load_inspector(manifest: Manifest, entry: ClassEntry, read: Read) -> Inspector | None:
    if not (head := manifest.fitted.get(head_name(entry))):
        return None
    fitted = read(head.blob)
    good = [read(manifest.patches[id_]) for id_ in reference_ids(fitted)]
    return Inspector(entry.name, good, fitted, manifest.reject_rate) if good else None


def reference_ids(fitted: Arrays) -> list[str]:
    return [f"{key:016x}" for key in fitted["references"].tolist()]


class Inspectors:
    """It is false if the model inspects no class."""

    def __init__(self, manifest: Manifest, read: Read, before: "Inspectors | None" = None) -> None:
        """Inspectors that it shares with the revision `before` are not loaded again."""
        self._network = manifest.network
        self._loaded: dict[object, Inspector | None] = {}
        self._by_class: dict[int, Inspector | None] = {}
        for row, entry in enumerate(manifest.classes):
            if "inspect" in entry.marks:
                key = entry.name, manifest.fitted.get(head_name(entry)), manifest.reject_rate
                self._by_class[row] = self._loaded[key] = (before._loaded.get(key) if before else None) or _load(
                    manifest, entry, read
                )

    def __bool__(self) -> bool:
        return bool(self._by_class)

    def applies_to(self, answer: Answer) -> bool:
        """Return whether this is an inspected product, or an unknown thing, which may be a broken one."""
        return bool(self) and (answer.label is None or int(answer.probabilities.argmax()) in self._by_class)

    def inspect(self, seen: Seen, encode: Encode) -> Answer:
        """Return the answer with its verdict, or with the reason why it has none."""
        answer, picture = seen.answer, seen.picture
        if not self.applies_to(answer):
            return replace(answer, inspection="class")
        row = max(self._by_class, key=answer.probabilities.__getitem__)
        if not (inspector := self._by_class[row]):
            return replace(answer, inspection="no_references")
        windows = inspector.aligner.windows(picture)
        views = [picture.view(window) for window in windows]
        known = [seen.patches] if seen.patches is not None and views[0] is picture.pixels else []
        if (patches := encode(views[len(known) :]) if views[len(known) :] else []) is None:
            return replace(answer, inspection="budget")
        with _one_thread():
            verdict = inspector.inspect(levels_of([*known, *patches], self._network), windows, picture.size)
        return reconciled(replace(answer, passes=answer.passes + len(patches)), verdict)


def reconciled(answer: Answer, verdict: Verdict) -> Answer:
    """Return the answer with this verdict, such that nothing is both unknown and good."""
    if answer.label is not None or verdict.is_defect:
        return replace(answer, inspection=verdict)
    # Every patch matches the good photos, which is stronger evidence than one embedding.
    if answer.names[int(answer.probabilities.argmax())] == verdict.product:
        return replace(answer, inspection=verdict, familiarity=THRESHOLD)
    return replace(answer, inspection=verdict.rejected())


def _load(manifest: Manifest, entry: ClassEntry, read: Read) -> Inspector | None:
    try:
        inspector = load_inspector(manifest, entry, read)
    except EdgeCilError as damage:
        log.warning("%s. %r is not inspected; to repair it, run rebuild", damage, entry.name)
        return None
    if not inspector:
        log.warning("%r is not inspected, because none of its good photos is here; teach it some", entry.name)
    return inspector


@contextmanager
def _one_thread() -> Iterator[None]:
    """BLAS's idle threads spin, and would take cores from the engine. Its limit is global, so callers take turns."""
    with _scoring, blas_threads(1):
        yield
