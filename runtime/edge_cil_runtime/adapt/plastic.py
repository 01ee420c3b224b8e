"""PLASTIC on a stream: exact in line, or delayed where frames must not wait."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation, Context
from edge_cil_runtime.adapt.gradients import TrainableNetwork
from edge_cil_runtime.adapt.jobs import JobRunner
from edge_cil_runtime.adapt.student import Student
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.snapshot import Sample, Snapshot


class _Plastic(Adaptation):
    def __init__(self, context: Context, snapshot: Snapshot, settings: PlasticSettings) -> None:
        self._runner = JobRunner(context.live, low_priority=True)
        super().__init__(context, self._runner)
        self._settings = settings
        self._recent: deque[np.ndarray] = deque(maxlen=settings.batch)
        self._load(snapshot.classifier)

    def _load(self, classifier: Classifier) -> None:
        self._network = TrainableNetwork(self._context.store, classifier, self._context.stop)
        kind = Student
        if self._settings.sar:
            from edge_cil_runtime.adapt.sar import SharpnessAwareStudent

            kind = SharpnessAwareStudent
        self._student = kind(self._network, self._settings)
        self._forget()

    def _activity(self) -> str:
        return "adapting"

    def _forget(self) -> None:
        self._runner.abandon()
        self._recent.clear()
        self._norms: np.ndarray | None = None
        self._reset_due = True  # left to the next step, because one may be under way

    def _step(self, pictures: np.ndarray, classifier: Classifier) -> tuple[np.ndarray | None, np.ndarray | None]:
        if len(classifier.names) < 2:
            return None, None
        if self._reset_due:
            self._reset_due = False
            self._student.reset_all()
        return self._student.adapt(pictures, classifier)

    def _prepare(self, snapshot: Snapshot, samples: Sequence[Sample]) -> Sequence[Sample]:
        if snapshot.manifest.embedding_key != self._network.embedding_key:
            self._load(snapshot.classifier)
        return [replace(sample, norms=self._norms) for sample in samples]


class InlinePlastic(_Plastic):
    """Each batch is answered by its own student."""

    def __init__(self, context: Context, snapshot: Snapshot, settings: PlasticSettings) -> None:
        super().__init__(context, snapshot, settings)
        self.batch_size = settings.batch

    def _prepare(self, snapshot: Snapshot, samples: Sequence[Sample]) -> Sequence[Sample]:
        samples, settings = super()._prepare(snapshot, samples), self._settings
        if self._frozen:
            return samples
        self._norms, embeddings = self._step(np.stack([sample.pixels for sample in samples]), snapshot.classifier)
        # The student's forward and backward passes and the teacher's, for each view.
        each_step = settings.views * (2 + bool(settings.kl_weight)) * (1 + settings.sar)
        passes = settings.steps * each_step or settings.views - 1
        return [
            Sample(sample.pixels, self._norms, None if embeddings is None else embeddings[index], passes)
            for index, sample in enumerate(samples)
        ]


class DelayedPlastic(_Plastic):
    """The student of the latest finished batch answers the frames that follow."""

    def __init__(self, context: Context, snapshot: Snapshot, settings: PlasticSettings) -> None:
        if settings.parameters != "norms" or not settings.steps:
            raise EdgeCilError("with a camera or a budget, PLASTIC needs at least one step, on LayerNorm alone")
        super().__init__(context, snapshot, settings)

    def _learn(self, snapshot: Snapshot, sample: Sample, answer: Answer) -> None:
        if self._frozen:
            return
        self._runner.give_time(snapshot.queue.times)
        self._recent.append(sample.pixels)
        if len(self._recent) == self._settings.batch and not self._runner.busy:
            pictures = np.stack(self._recent)
            self._recent.clear()
            self._runner.start(partial(self._step, pictures, snapshot.classifier), self._adopt)

    def _adopt(self, published: tuple[np.ndarray | None, np.ndarray | None]) -> None:
        self._norms, _ = published
