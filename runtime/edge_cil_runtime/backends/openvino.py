"""OpenVINO on the CPU: the fastest where the CPU has int8 dot products."""

import os
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from edge_cil_runtime.backends.base import Backend, Graph, cpu_lanes
from edge_cil_runtime.errors import require

openvino = require("openvino", "openvino")


class OpenVinoBackend(Backend):
    name = "openvino"
    has_parallel_form = True

    def __init__(self, graph: Graph, parallel: bool) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.lanes = cpu_lanes(parallel)
        config: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY"}
        if parallel:
            config = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(self.lanes)}
        config["ENABLE_CPU_PINNING"] = False  # or two cameras' processes would be pinned to the same cores
        if self.precision == "fp32":
            config["INFERENCE_PRECISION_HINT"] = "f32"  # else it computes in bf16 wherever it can
        cache = graph.cache / self.name  # another user's run may have made it, and OpenVINO fails if it cannot write
        if os.access(next(folder for folder in (cache, *cache.parents) if os.path.exists(folder)), os.W_OK):
            config["CACHE_DIR"] = str(cache)
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(graph.path(".xml"), graph.path(".bin")), "CPU", config)
        self._idle: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(self.lanes):
            self._idle.put(_Lane(compiled.create_infer_request()))

    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        lane = self._idle.get()
        try:
            lane.pixels[0] = pixels
            return np.stack([lane.run(norms, self.no_adapter if adapter is None else adapter) for adapter in adapters])
        finally:
            self._idle.put(lane)


class _Lane:
    """An inference request, written to in place. It remembers what its inputs already hold."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self.pixels = request.get_tensor("pixels").data
        self._held: dict[str, np.ndarray] = {}

    def run(self, norms: np.ndarray, adapter: np.ndarray) -> np.ndarray:
        for name, values in (("norms", norms), ("adapter", adapter)):
            if self._held.get(name) is not values:
                self._request.get_tensor(name).data[:] = self._held[name] = values
        return self._request.infer()[0][0]


open_graph = OpenVinoBackend
