"""PLASTIC on a stream: exact in line, or delayed where frames must not wait."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.adapt.sidepath import SidePath
from edge_cil_runtime.adapt.student import Student
from edge_cil_runtime.classify.engine import View
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.stream.frames import Shot
from edge_cil_runtime.threads import batched

if TYPE_CHECKING:
    from edge_cil_runtime.loaded import Model


class _Plastic(Adaptation):
    def __init__(self, model: "Model", settings: PlasticSettings, background: bool) -> None:
        super().__init__(background)
        self._model, self._settings = model, settings
        self._recent: deque[np.ndarray] = deque(maxlen=settings.batch)
        self._revision = model.classifier.manifest.revision
        self._load()

    def _load(self) -> None:
        self._side = SidePath(self._model.store, self._model.classifier, self._worker.closed)
        self._student = Student(self._side, self._settings)
        self._forget()

    def _activity(self) -> str:
        return "adapting"

    def _forget(self) -> None:
        self._worker.abandon()
        self._recent.clear()
        self._norms: np.ndarray | None = None
        self._afresh = True  # left to the next step, because one may be under way

    def _step(self, pictures: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        classifier = self._model.classifier
        if len(classifier.names) < 2:
            return None, None
        if self._afresh:
            self._afresh = False
            self._student.start_afresh()
        return self._student.adapt(pictures, classifier)

    def _view(self, shot: Shot) -> View:
        assert shot.pixels is not None
        manifest = self._model.classifier.manifest
        if manifest.revision != self._revision:
            self._revision = manifest.revision
            if manifest.embedding_key != self._side.embedding_key:
                self._guarded(self._load)
        return View(shot.pixels, None if self._failed else self._norms)


class InlinePlastic(_Plastic):
    """Each batch is answered by its own student."""

    def __init__(self, model: "Model", settings: PlasticSettings) -> None:
        super().__init__(model, settings, background=False)

    def viewed(self, shots: Iterable[Shot]) -> Iterator[Shot]:
        for batch in batched(shots, self._settings.batch):
            batch = list(super().viewed(batch))
            fresh = [shot for shot in batch if shot.pixels is not None]
            if fresh and not self._frozen and not self._failed:
                self._guarded(partial(self._adapt, fresh))
            yield from batch

    def _adapt(self, shots: list[Shot]) -> None:
        started, settings = perf_counter(), self._settings
        pictures = np.stack([shot.pixels for shot in shots if shot.pixels is not None])
        for shot, pixels in zip(shots, pictures, strict=True):
            shot.view = View(pixels)  # what is left if the step fails
        self._norms, embeddings = self._step(pictures)
        # The student's forward and backward passes and the teacher's, for each view.
        each_step = settings.views * (2 + bool(settings.kl_weight)) * (1 + settings.sar)
        passes = settings.steps * each_step or settings.views - 1
        share = (perf_counter() - started) / len(shots)
        for index, shot in enumerate(shots):
            shot.view = View(pictures[index], self._norms, None if embeddings is None else embeddings[index], passes)
            shot.seconds += share


class DelayedPlastic(_Plastic):
    """The student of the latest finished batch answers the frames that follow."""

    def __init__(self, model: "Model", settings: PlasticSettings, background: bool) -> None:
        if settings.parameters != "norms" or not settings.steps:
            raise EdgeCilError("with a camera or a budget, PLASTIC needs at least one step, on LayerNorm alone")
        super().__init__(model, settings, background)

    def _learn(self, shot: Shot) -> None:
        assert shot.pixels is not None
        if self._frozen:
            return
        self._recent.append(shot.pixels)
        if len(self._recent) == self._settings.batch and not self._worker.busy:
            pictures = np.stack(self._recent)
            self._recent.clear()
            self._worker.start(partial(self._step, pictures), self._take_up)

    def _take_up(self, published: tuple[np.ndarray | None, np.ndarray | None]) -> None:
        self._norms, _ = published
