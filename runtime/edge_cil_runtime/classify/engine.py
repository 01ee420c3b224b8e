"""A backend shared between threads, answering frames within a deadline."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.budget import PassCost
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.errors import EdgeCilError


@dataclass(frozen=True)
class View:
    """A frame as the network is to see it."""

    pixels: np.ndarray
    norms: np.ndarray | None = None  # None means the stored LayerNorm values
    embedding: np.ndarray | None = None  # the first pass's, where the side-path has made it already
    passes: int = 0  # that adaptation has spent on it


class Engine:
    def __init__(self, backend: Encoder) -> None:
        self.backend = backend
        self.cost = PassCost()
        self._lanes = threading.Lock()
        self._queue = threading.Lock()
        self._this_thread = threading.local()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep the backend for several passes. A caller that does not gives way after each."""
        if getattr(self._this_thread, "has_turn", False):
            yield
            return
        # A thread that has just finished must queue behind one that is waiting, or it could starve the camera.
        with self._queue:
            self._lanes.acquire()
        self._this_thread.has_turn = True
        try:
            yield
        finally:
            self._this_thread.has_turn = False
            self._lanes.release()

    def answer(self, classifier: Classifier, view: View, top_k: int, deadline: float | None = None) -> Answer:
        norms = classifier.norms if view.norms is None else view.norms

        def adapter_passes(adapters: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            affordable = adapters[: self.cost.affordable(len(adapters), deadline)]
            return list(self.embed(view.pixels, norms, affordable)) if affordable else []

        first = view.embedding
        if first is None:
            [first] = self.embed(view.pixels, norms, [classifier.first_adapter])
        answer = classifier.answer(first, top_k, adapter_passes)
        return replace(answer, passes=answer.passes + view.passes) if view.passes else answer

    def close(self) -> None:
        with self.turn():
            self.backend.close()

    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        with self.turn():
            started = time.perf_counter()
            embeddings = self.backend.encode([pixels] * len(adapters), norms, adapters)["embedding"]
            if len(adapters) == 1:  # on a GPU, a batch costs little more than one pass
                self.cost.record(time.perf_counter() - started)
        if not np.isfinite(embeddings).all():
            name = f"{self.backend.name} {self.backend.precision}"
            raise EdgeCilError(f"the {name} engine overflowed; export the model with --precision fp32")
        return embeddings
