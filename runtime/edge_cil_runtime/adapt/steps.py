"""When the continual mode takes gradient steps on LayerNorm, and the values that they have reached."""

import importlib
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from edge_cil_runtime.adapt.base import Context, obstacle_to_steps
from edge_cil_runtime.adapt.correction import Correction
from edge_cil_runtime.adapt.jobs import JobRunner
from edge_cil_runtime.adapt.search import PLAUSIBLE, Candidate, KeptFrame
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.events import Event
from edge_cil_runtime.snapshot import Snapshot

if TYPE_CHECKING:
    from edge_cil_runtime.adapt.gradients import Learner, TrainableNetwork

BATCH = 16
VARIED = 10  # classes; with fewer, a step would split one class or reinforce its errors
RECENT_FRAMES = 256  # the frames whose labels tell how varied the stream is
KEPT_FRAMES = 64  # the frames that batches are drawn from, each of another class
LEARNABLE = 0.1  # a frame that is less familiar than this may be an unknown thing, and is never learned from
RECOVERED = 0.9  # the familiarity at which a step has nothing left to gain
MAX_STEPS = 57  # for one drift; gains level off, and long runs only add risk
CHECK_EVERY = 8  # steps, from the first to the last
MAX_LOSS = 0.1  # the familiarity that adapted values may cost before they are dropped


class Steps:
    def __init__(self, context: Context, snapshot: Snapshot) -> None:
        self.obstacle = obstacle_to_steps(snapshot.manifest.network.backbone)
        self.runner = JobRunner(context.live, low_priority=True)
        self._context = context
        self._network: TrainableNetwork | None = None
        self.drop()

    def possible(self, classifier: Classifier) -> bool:
        return len(classifier.names) >= VARIED and not obstacle_to_steps(classifier.manifest.network.backbone)

    def drop(self) -> None:
        """Return to the stored values."""
        self.runner.abandon()
        self.norms: np.ndarray | None = None
        self._learner: Learner | None = None
        self._taken = 0
        self.forget_frames()

    def forget_frames(self) -> None:
        self._labels: deque[int] = deque(maxlen=RECENT_FRAMES)
        self._familiarities: deque[float] = deque(maxlen=KEPT_FRAMES)
        self._newest: dict[int, np.ndarray] = {}  # each label's latest picture, from the oldest label
        self._unused = 0  # frames since the last step

    def remember(self, corrected: np.ndarray, label: int, familiarity: float) -> None:
        self._labels.append(label)
        self._familiarities.append(familiarity)
        self._unused += 1
        if familiarity >= LEARNABLE:
            others = [item for item in self._newest.items() if item[0] != label]
            self._newest = dict([*others, (label, corrected)][-KEPT_FRAMES:])

    def start_if_due(self, snapshot: Snapshot, frames: Sequence[KeptFrame], correction: Correction | None) -> None:
        """Start a step if one is due and safe. `frames` are what its values are checked on."""
        if self.runner.busy or self._unused < BATCH or self._taken >= MAX_STEPS:
            return
        varied = min(_effective_classes(self._labels), len(self._newest)) >= VARIED
        if varied and PLAUSIBLE <= np.mean(self._familiarities) < RECOVERED and self.possible(snapshot.classifier):
            pictures = list(self._newest.values())
            batch = np.stack(
                [pictures[row] for row in np.random.default_rng(self._taken).permutation(len(pictures))[:BATCH]]
            )
            check = partial(Candidate, snapshot, frames, correction) if self._taken % CHECK_EVERY == 0 else None
            self._taken, self._unused = self._taken + 1, 0
            self.runner.start(partial(self._step, self._learner, batch, snapshot.classifier, check), self._adopt)

    def network(self, classifier: Classifier) -> "TrainableNetwork":
        if self._network is None or self._network.embedding_key != classifier.manifest.embedding_key:
            gradients = importlib.import_module("edge_cil_runtime.adapt.gradients")
            self._network = gradients.TrainableNetwork(self._context.store, classifier, self._context.stop)
        return self._network

    def _step(
        self, learner: "Learner | None", batch: np.ndarray, classifier: Classifier, check: "partial[Candidate] | None"
    ) -> tuple["Learner", np.ndarray | None]:
        """Take one step, on the job's thread. The LayerNorm values are None if they failed their check."""
        learner = learner or self.network(classifier).learner()
        norms = learner.step(batch, classifier)
        return learner, None if check and _is_worse(check(norms), check(None)) else norms

    def _adopt(self, result: tuple["Learner", np.ndarray | None]) -> None:
        self._learner, self.norms = result
        if self.norms is None:
            self._taken = MAX_STEPS
            message = "the adapted LayerNorm values failed their check, so the stored ones are in use again"
            self._context.emit(Event("adaptation_rolled_back", message))


def _effective_classes(labels: Sequence[int]) -> float:
    """Return the number of equally common classes that would be as varied as these labels."""
    fractions = np.array(list(Counter(labels).values())) / len(labels)
    return float(np.exp(-(fractions * np.log(fractions)).sum()))


def _is_worse(adapted: Candidate, stored: Candidate) -> bool:
    """Whether adapted values make the frames less familiar, or collapse their predictions into few classes."""
    collapsed = 2 * len(set(adapted.labels())) < len(set(stored.labels()))
    return collapsed or adapted.familiarity() < stored.familiarity() - MAX_LOSS
