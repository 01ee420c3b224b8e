"""When the continual mode steps LayerNorm, and the values that its steps have reached."""

import importlib
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from edge_cil_runtime.adapt.base import Context
from edge_cil_runtime.adapt.correction import Correction
from edge_cil_runtime.adapt.memory import Memory, Sample
from edge_cil_runtime.adapt.trial import PLAUSIBLE
from edge_cil_runtime.adapt.worker import Worker
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.classify.classifier import Classifier

if TYPE_CHECKING:
    from edge_cil_runtime.adapt.sidepath import Learner, SidePath

BATCH = 16
VARIED = 10  # classes: with fewer, a step would pull one class apart or reinforce its errors
LEARNABLE = 0.2  # a frame less familiar than this may be an unknown thing, and is never learned from
RECOVERED = 0.9  # the familiarity at which a step has nothing left to gain
MAX_STEPS = 60  # for one drift; gains level off, and long runs only add risk


class Steps:
    def __init__(self, context: Context, worker: Worker) -> None:
        self.available = is_installed("torch")
        self._context, self._worker = context, worker
        self._side: SidePath | None = None
        self.drop()

    def possible(self, classifier: Classifier) -> bool:
        return self.available and len(classifier.names) >= VARIED

    def within_reach(self, memory: Memory) -> bool:
        """Whether the stream is nearly varied enough, so that every frame is worth remembering."""
        return self.norms is not None or memory.variety() > VARIED / 2

    def drop(self, for_good: bool = False) -> None:
        """Back to the stored values; `for_good`, with no more steps for this drift."""
        self._worker.abandon()
        self._learner: Learner | None = None
        self.norms: np.ndarray | None = None
        self._taken, self._due = MAX_STEPS if for_good else 0, 0

    def renew(self) -> None:
        """The drift has changed, so values that have not been dropped may go further."""
        if self.norms is not None:
            self._taken = 0

    def take(self, memory: Memory, correction: Correction | None, classifier: Classifier, frame: int) -> bool:
        """Start a step, if one is due and safe."""
        if not self.available or self._worker.busy or frame < self._due or self._taken >= MAX_STEPS:
            return False
        if memory.variety() < VARIED or not PLAUSIBLE <= memory.familiarity() < RECOVERED:
            return False
        batch = memory.one_of_each(BATCH, LEARNABLE, np.random.default_rng(self._taken))
        if len(batch) < VARIED:
            return False
        self._taken, self._due = self._taken + 1, frame + BATCH
        self._worker.start(partial(self._step, self._learner, batch, correction, classifier), self._take_up)
        return True

    def side_path(self, classifier: Classifier) -> "SidePath":
        if self._side is None or self._side.embedding_key != classifier.manifest.embedding_key:
            sidepath = importlib.import_module("edge_cil_runtime.adapt.sidepath")
            self._side = sidepath.SidePath(self._context.store, classifier, self._context.stop)
        return self._side

    def _step(
        self, learner: "Learner | None", batch: list[Sample], correction: Correction | None, classifier: Classifier
    ) -> tuple["Learner", np.ndarray]:
        """On the side-path's thread."""
        learner = learner or self.side_path(classifier).learner()
        pictures = np.stack([correction(sample.pixels) if correction else sample.pixels for sample in batch])
        return learner, learner.step(pictures, classifier)

    def _take_up(self, result: tuple["Learner", np.ndarray]) -> None:
        self._learner, self.norms = result
