"""How CPU engines use the cores: all of them on one picture for latency, or one on each picture for throughput.

Every picture gets an engine call of its own. ONNX Runtime's dynamic int8 takes one range for a whole call, so in a
true batch a result would depend on its neighbours.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from edge_cil_runtime.backends.base import Encoder, Features, Graph, Pass
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.threads import cores

log = logging.getLogger("edge_cil")

MAX_BATCH = 8

Engine = Callable[[Pass, np.ndarray, Sequence[str]], Features]  # takes a pass, LayerNorm values and output names


class CpuEncoder(Encoder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.max_batch = min(cores(), MAX_BATCH)
        self._graph = graph
        self._latency_engine = self._load(callers=1)
        self._pool = ThreadPoolExecutor(self.max_batch, "encoder")

    @abstractmethod
    def _load(self, callers: int) -> Engine:
        """Load an engine that shares the cores among `callers` concurrent threads, and set `self.outputs`."""

    @cached_property
    def _throughput_engine(self) -> Engine | None:
        """It holds a second copy of the weights, so it is loaded only when the first batch needs it."""
        try:
            return self._load(callers=self.max_batch)
        except EdgeCilError as error:  # a new export has replaced the files since this encoder was opened
            log.debug("running batches one picture at a time: %s", error)
            return None

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        concurrent = self._concurrent_passes(len(passes))
        if concurrent and (engine := self._throughput_engine):
            yield from self._pool.map(lambda one: engine(one, norms, outputs), passes[:concurrent])
            passes = passes[concurrent:]
        for one in passes:
            yield self._latency_engine(one, norms, outputs)

    def _concurrent_passes(self, count: int) -> int:
        """Leave out a last round that would idle half the cores: its passes finish sooner one by one on all cores."""
        if self.max_batch == 1:
            return 0
        remainder = count % self.max_batch
        return count if 2 * remainder > self.max_batch else count - remainder

    def close(self) -> None:
        self._pool.shutdown()
