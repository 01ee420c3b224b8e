"""One revision's scoring: the first pass, and then the adapter passes that its method and the budget allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.classify.heads import Head, softmax
from edge_cil_runtime.classify.looks import Looks
from edge_cil_runtime.classify.unknowns import Unknowns, load_unknowns
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Arrays

SURE = 0.9  # where the first pass gives one class this share of its task, that task's adapter is not asked
ADAPTER_SHARE = 0.5  # of the logits within a task; the first pass has the rest

# Embeds the frame through as many of these adapters as the budget affords, from the first: [0 or more, width].
AdapterPasses = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Specialist:
    """A task's adapter, and the head over its classes in that adapter's space."""

    adapter: np.ndarray
    head: Head
    members: np.ndarray  # class indices
    helps: bool


@dataclass(frozen=True)
class Answer:
    names: Sequence[str]
    revision: int
    probabilities: np.ndarray  # [classes]
    familiarity: float
    embedding: np.ndarray  # of the first pass
    passes: int


def pack_head(head: Head, **parts: Unknowns | Looks) -> Arrays:
    named = {f"{part}.{name}": array for part, fitted in parts.items() for name, array in vars(fitted).items()}
    return {**head.to_arrays(), **named}


def _unpack(arrays: Arrays, part: str = "") -> Arrays:
    return {name.rpartition(".")[2]: array for name, array in arrays.items() if name.rpartition(".")[0] == part}


class Classifier:
    """Immutable, so that a frame is answered by one revision from start to end."""

    def __init__(self, manifest: Manifest, load: Callable[[str], Arrays], before: "Classifier | None" = None) -> None:
        """What it shares with the revision `before` is not read again, nor uploaded to the engine again."""
        self._blobs: dict[str, Arrays] = {}

        def read(digest: str) -> Arrays:
            self._blobs[digest] = (before._blobs.get(digest) if before else None) or load(digest)
            return self._blobs[digest]

        self.manifest = manifest
        self.names = [entry.name for entry in manifest.classes]
        self.norms = read(manifest.network.backbone.norms)["norms"]
        numbers = {task.adapter: number for number, task in enumerate(manifest.tasks)}
        self._task_of = np.array([numbers[entry.adapter] if entry.adapter else -1 for entry in manifest.classes])
        self.adapters = {digest: read(digest)["adapter"] for digest in {*numbers, manifest.first_adapter} if digest}
        self.first_adapter = self.adapters.get(manifest.first_adapter or "")
        self.specialists = [
            Specialist(
                self.adapters[task.adapter],
                Head(**read(task.head)),
                np.flatnonzero(self._task_of == number),
                task.helps,
            )
            for number, task in enumerate(manifest.tasks)
        ]
        if manifest.head:
            arrays = read(manifest.head)
            self.head = Head(**_unpack(arrays))
            self.unknowns = load_unknowns(_unpack(arrays, "unknowns"), manifest, load)
            self.looks = Looks(**_unpack(arrays, "looks"))

    def answer(self, embedding: np.ndarray, top_k: int, adapter_passes: AdapterPasses) -> Answer:
        if not self.names:
            return Answer(self.names, self.manifest.revision, np.empty(0), 0.0, embedding, 1)
        passes = 1

        def embed(specialists: Sequence[Specialist]) -> Sequence[np.ndarray]:
            nonlocal passes
            costly = [one.adapter for one in specialists if one.adapter is not self.first_adapter]
            results = list(adapter_passes(costly)) if costly else []
            passes += len(results)
            embeddings = []
            for specialist in specialists:
                if specialist.adapter is not self.first_adapter and not results:
                    break
                embeddings.append(embedding if specialist.adapter is self.first_adapter else results.pop(0))
            return embeddings

        logits = self.head.logits(embedding)
        if self.specialists:
            rule = self._dpta if self.manifest.method == "dpta" else self._cascade
            probabilities = rule(logits, np.argsort(-logits, kind="stable")[:top_k], embed)
        else:
            probabilities = softmax(logits)
        familiarity = self.unknowns.familiarity(embedding)
        return Answer(self.names, self.manifest.revision, probabilities, familiarity, embedding, passes)

    def _specialists_of(self, candidates: np.ndarray) -> list[Specialist]:
        return [self.specialists[task] for task in dict.fromkeys(self._task_of[candidates].tolist()) if task >= 0]

    def _cascade(
        self, logits: np.ndarray, candidates: np.ndarray, embed: Callable[[Sequence[Specialist]], Sequence[np.ndarray]]
    ) -> np.ndarray:
        """P(class) = P(its task | first pass) x P(class | its task). An adapter only re-ranks its own classes."""
        probabilities = softmax(logits)
        specialists = sorted(self._specialists_of(candidates), key=lambda one: -probabilities[one.members].sum())
        for specialist in specialists:
            members = specialist.members
            mass = probabilities[members].sum()
            if mass < probabilities.max():
                break
            if not specialist.helps or probabilities[members].max() >= SURE * mass:
                continue
            for adapted in embed([specialist]):
                blend = ADAPTER_SHARE * specialist.head.logits(adapted) + (1 - ADAPTER_SHARE) * logits[members]
                probabilities[members] = mass * softmax(blend)
        return probabilities

    def _dpta(
        self, logits: np.ndarray, candidates: np.ndarray, embed: Callable[[Sequence[Specialist]], Sequence[np.ndarray]]
    ) -> np.ndarray:
        """Each candidate's cosine under its own task's adapter, compared across adapters, as published."""
        specialists = self._specialists_of(candidates)
        adapted = embed(specialists)
        if not len(adapted):
            return softmax(logits)
        cosines = np.where(self._task_of < 0, logits / self.head.scale, -1.0)
        for specialist, embedding in zip(specialists, adapted, strict=False):
            cosines[specialist.members] = specialist.head.cosines(embedding)
        scores = np.full(len(logits), -np.inf)
        scores[candidates] = self.head.scale * cosines[candidates]
        return softmax(scores)
