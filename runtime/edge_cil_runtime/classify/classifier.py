"""One revision's heads: which task adapters a picture needs, and what its embeddings then mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from edge_cil_runtime.classify.heads import Head, softmax
from edge_cil_runtime.classify.looks import Looks
from edge_cil_runtime.classify.ranpac import RanPacHead
from edge_cil_runtime.classify.unknowns import THRESHOLD, Unknowns
from edge_cil_runtime.inspection.verdict import Uninspected, Verdict
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Arrays

LOSS_RATIO = "loss_ratio"  # stored with an adapter: the held-out log-loss with it, over that of the first pass
DOUBTFUL = 0.6  # an answer with less confidence than this is worth a person's review


@dataclass(frozen=True)
class TaskHead:
    """The head over one task's classes, in the embedding space of that task's adapter."""

    adapter: str  # the key in `Classifier.adapters`
    head: Head
    members: np.ndarray  # class indices
    helps: bool  # whether it beat the first pass on photos that it was not trained on
    loss_ratio: float = 1.0

    @property
    def weight(self) -> float:
        """The adapter's weight in the logits within its task. The first pass has the rest."""
        return min(max(1 - self.loss_ratio, 0.5), 0.9)

    @property
    def sure(self) -> float:
        """It is skipped when one class has this fraction of the task's probability. A strong adapter runs more."""
        return 1 - min(max(self.loss_ratio / 5, 0.01), 0.1)


@dataclass(frozen=True)
class Features:
    """What the network has computed for one picture so far."""

    embedding: np.ndarray  # from the first pass
    logits: np.ndarray  # [classes], from that embedding; -inf for a class that is excluded
    adapted: Mapping[str, np.ndarray] = field(default_factory=dict)  # embeddings by adapter

    def with_adapted(self, adapter: str, embedding: np.ndarray) -> "Features":
        return Features(self.embedding, self.logits, {**self.adapted, adapter: embedding})


@dataclass(frozen=True)
class Answer:
    names: Sequence[str]
    revision: int
    probabilities: np.ndarray  # [classes]
    familiarity: float
    embedding: np.ndarray  # from the first pass
    passes: int
    seconds: Mapping[str, float] = field(default_factory=dict)  # the time spent on it, by stage
    inspection: Verdict | Uninspected | None = None  # None if the model inspects no class

    @property
    def label(self) -> str | None:
        return self.names[int(self.probabilities.argmax())] if self.familiarity >= THRESHOLD else None

    @property
    def is_doubtful(self) -> bool:
        return self.label is None or self.probabilities.max() < DOUBTFUL


def pack_head(head: Head, **parts: Unknowns | Looks) -> Arrays:
    named = {f"{part}.{name}": array for part, fitted in parts.items() for name, array in vars(fitted).items()}
    return {**head.to_arrays(), **named}


def _unpack(arrays: Arrays, part: str = "") -> Arrays:
    return {name.rpartition(".")[2]: array for name, array in arrays.items() if name.rpartition(".")[0] == part}


class Classifier:
    """It never changes, and never calls the network."""

    def __init__(self, manifest: Manifest, load: Callable[[str], Arrays], before: "Classifier | None" = None) -> None:
        """Arrays that it shares with the revision `before` are not read again, nor uploaded to the engine again."""
        self._blobs: dict[str, Arrays] = {}

        def read(digest: str) -> Arrays:
            if digest not in self._blobs:
                self._blobs[digest] = (before._blobs.get(digest) if before else None) or load(digest)
            return self._blobs[digest]

        self.manifest = manifest
        self.names = [entry.name for entry in manifest.classes]
        self.norms = read(manifest.network.backbone.norms)["norms"]
        numbers = {task.adapter: number for number, task in enumerate(manifest.tasks)}
        self._task_of = np.array([numbers[entry.adapter] if entry.adapter else -1 for entry in manifest.classes], int)
        self.adapters = {digest: read(digest)["adapter"] for digest in {*numbers, manifest.first_adapter} if digest}
        self.first_adapter = self.adapters.get(manifest.first_adapter or "")
        self.tasks = [
            TaskHead(
                task.adapter,
                Head(**read(task.head)),
                np.flatnonzero(self._task_of == number),
                task.helps,
                float(read(task.adapter).get(LOSS_RATIO, 1)),
            )
            for number, task in enumerate(manifest.tasks)
        ]
        if manifest.head:
            arrays = read(manifest.head)
            self.head: Head = (RanPacHead if manifest.method == "ranpac" else Head)(**_unpack(arrays))
            self.unknowns = Unknowns(**_unpack(arrays, "unknowns"))
            self.looks = Looks(**_unpack(arrays, "looks"))

    def first_pass(self, embedding: np.ndarray, excluded: Sequence[int] = ()) -> Features:
        """`excluded` holds the indices of the classes that cannot be the answer."""
        logits = self.head.logits(embedding) if self.names else np.empty(0)
        logits[list(excluded)] = -np.inf
        return Features(embedding, logits)

    def adapters_needed(self, features: Features, top_k: int) -> list[str]:
        """Return the adapters to run next, most useful first. Ask again with their results, until none is left."""
        return self._score(features, top_k)[1] if self.tasks else []

    def answer(self, features: Features, top_k: int) -> Answer:
        """Answer from the embeddings that are there, even if more adapters were needed."""
        probabilities, familiarity = features.logits, 0.0
        if self.names:
            probabilities = self._score(features, top_k)[0] if self.tasks else softmax(features.logits)
            familiarity = self._familiarity(features)
        passes = 1 + len(features.adapted)
        return Answer(self.names, self.manifest.revision, probabilities, familiarity, features.embedding, passes)

    def _familiarity(self, features: Features) -> float:
        """A picture that resembles only an excluded class is unknown, and not the best of the others."""
        unknowns, kept = self.unknowns, ~np.isneginf(features.logits)
        familiarity = unknowns.familiarity(features.embedding)
        if kept.all():
            return familiarity
        by_class = ("prototypes", "baseline", "typical", "limit", "least_lead")
        narrowed = replace(unknowns, **{name: getattr(unknowns, name)[kept] for name in by_class})
        return min(familiarity, narrowed.familiarity(features.embedding))

    def _score(self, features: Features, top_k: int) -> tuple[np.ndarray, list[str]]:
        """Return the class probabilities, and the adapters whose embeddings are missing from them."""
        candidates = np.argsort(-features.logits, kind="stable")[:top_k]
        candidates = candidates[~np.isneginf(features.logits[candidates])]
        tasks = [self.tasks[number] for number in dict.fromkeys(self._task_of[candidates].tolist()) if number >= 0]
        adapted = {self.manifest.first_adapter or "": features.embedding, **features.adapted}
        if self.manifest.method == "dpta":
            return self._dpta(features.logits, candidates, tasks, adapted)
        return _cascade(features.logits, tasks, adapted)

    def _dpta(
        self, logits: np.ndarray, candidates: np.ndarray, tasks: list[TaskHead], adapted: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, list[str]]:
        """The published rule: each candidate's score is its cosine under its own task's adapter."""
        missing = [task.adapter for task in tasks if task.adapter not in adapted]
        scored = list(takewhile(lambda task: task.adapter in adapted, tasks))
        if not scored:
            return softmax(logits), missing
        cosines = np.where(self._task_of < 0, logits / self.head.scale, -1.0)
        for task in scored:
            cosines[task.members] = task.head.cosines(adapted[task.adapter])
        scores = np.full(len(logits), -np.inf)
        scores[candidates] = self.head.scale * cosines[candidates]
        return softmax(scores), missing


def _cascade(
    logits: np.ndarray, tasks: list[TaskHead], adapted: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, list[str]]:
    """P(class) = P(its task | first pass) x P(class | its task), so an adapter re-ranks only its own classes."""
    probabilities = softmax(logits)
    for task in sorted(tasks, key=lambda task: -probabilities[task.members].sum()):
        mass = probabilities[task.members].sum()
        if mass < probabilities.max():  # no class of this task, or of a later one, can win
            break
        if not task.helps or probabilities[task.members].max() >= task.sure * mass:
            continue
        if task.adapter not in adapted:
            return probabilities, [task.adapter]
        blend = task.weight * task.head.logits(adapted[task.adapter]) + (1 - task.weight) * logits[task.members]
        probabilities[task.members] = mass * softmax(blend)
    return probabilities, []
