"""OpenVINO on the CPU: the fastest backend where the CPU has int8 dot products."""

import os
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from edge_cil_runtime.backends.base import Features, Pass
from edge_cil_runtime.backends.cpu import CpuEncoder, Engine
from edge_cil_runtime.errors import require
from edge_cil_runtime.threads import cores

openvino = require("openvino", "openvino")


class OpenVinoEncoder(CpuEncoder):
    name = "openvino"

    def _load(self, callers: int) -> Engine:
        core = openvino.Core()
        model = core.read_model(self._graph.path(".xml"), self._graph.path(".bin"))
        compiled = core.compile_model(model, "CPU", self._config(callers))
        self.outputs = frozenset({"embedding", "patches"} & {name for port in compiled.outputs for name in port.names})
        idle: SimpleQueue[_Request] = SimpleQueue()
        for _ in range(callers):
            idle.put(_Request(compiled))

        def run(one: Pass, norms: np.ndarray, outputs: Sequence[str]) -> Features:
            request = idle.get()
            try:
                return request.run(one, norms, outputs)
            finally:
                idle.put(request)

        return run

    def _config(self, callers: int) -> dict[str, object]:
        config: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY"}
        if callers > 1:
            config = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(callers)}
        config["ENABLE_CPU_PINNING"] = False  # otherwise two processes would be pinned to the same cores
        if cores() != os.cpu_count():
            config["INFERENCE_NUM_THREADS"] = cores()  # stay within a container's CPU quota
        if self.precision == "fp32":
            config["INFERENCE_PRECISION_HINT"] = "f32"  # the default is bf16 on CPUs that have it
        # OpenVINO fails on a cache that it cannot write, such as one that another user created.
        cache = self._graph.cache / self.name
        if os.access(next(folder for folder in (cache, *cache.parents) if os.path.exists(folder)), os.W_OK):
            config["CACHE_DIR"] = str(cache)
        return config


class _Request:
    """An inference request that copies LayerNorm values and adapters into its inputs only when they change."""

    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        self._used = {name for port in compiled.inputs for name in port.names}  # OpenVINO drops the others
        self._pixels = self._request.get_tensor("pixels").data
        self._inputs: dict[str, np.ndarray] = {}

    def run(self, one: Pass, norms: np.ndarray, outputs: Sequence[str]) -> Features:
        self._pixels[0] = one.picture
        for name, values in (("norms", norms), ("adapter", one.adapter)):
            if name in self._used and self._inputs.get(name) is not values:
                self._request.get_tensor(name).data[:] = self._inputs[name] = values
        results = self._request.infer(share_outputs=True)
        return {name: results[name].copy() for name in outputs}


open_graph = OpenVinoEncoder
