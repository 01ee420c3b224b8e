"""How CPU engines use the cores: all of them on one picture for latency, or one on each picture for throughput.

Every picture gets an engine call of its own. ONNX Runtime's dynamic int8 takes one range for a whole call, so in a
true batch a result would depend on its neighbours.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from edge_cil_runtime.backends.base import Encoder, Features, Graph, Pass
from edge_cil_runtime.threads import cores

log = logging.getLogger("edge_cil")

MAX_BATCH = 8
PICTURES_BEFORE_LOADING = 32

Engine = Callable[[Pass, np.ndarray, Sequence[str]], Features]  # takes a pass, LayerNorm values and output names


class CpuEncoder(Encoder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.max_batch = min(cores(), MAX_BATCH)
        self._graph = graph
        self._latency_engine = self._load(callers=1)
        self._pool = ThreadPoolExecutor(self.max_batch, "encoder")
        self._loading: Future[Engine | None] | None = None  # of the throughput engine
        self._batched_pictures = 0

    @abstractmethod
    def _load(self, callers: int) -> Engine:
        """Load an engine that shares the cores among `callers` concurrent threads, and set `self.outputs`."""

    def prepare_for_batches(self) -> None:
        if self.max_batch > 1:
            wait([self._start_loading()])

    def save_memory(self) -> None:
        self.max_batch = 1

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        concurrent = passes[: self._concurrent_passes(len(passes))]
        if concurrent and (engine := self._throughput_engine(concurrent)):
            yield from self._pool.map(lambda one: engine(one, norms, outputs), concurrent)
            passes = passes[len(concurrent) :]
        for one in passes:
            yield self._latency_engine(one, norms, outputs)

    def _throughput_engine(self, passes: Sequence[Pass]) -> Engine | None:
        """Return the engine if it is ready. It costs memory and time to load, which only a long job repays."""
        self._batched_pictures += len({id(one.picture) for one in passes}) - 1  # one frame's adapters do not count
        if self._batched_pictures >= PICTURES_BEFORE_LOADING:
            self._start_loading()
        return self._loading.result() if self._loading and self._loading.done() else None

    def _start_loading(self) -> Future[Engine | None]:
        def load() -> Engine | None:
            try:
                return self._load(callers=self.max_batch)
            except Exception as error:  # for example, a new export has replaced the files
                log.warning("%s will run batches one picture at a time: %s", self.name, error)
                return None

        self._loading = self._loading or self._pool.submit(load)
        return self._loading

    def _concurrent_passes(self, count: int) -> int:
        """Leave out a last round that would idle half the cores: its passes finish sooner one by one on all cores."""
        if self.max_batch == 1:
            return 0
        remainder = count % self.max_batch
        return count if 2 * remainder > self.max_batch else count - remainder

    def close(self) -> None:
        self._pool.shutdown()
