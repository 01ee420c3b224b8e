"""ONNX Runtime on the CPU: the backend that runs everywhere."""

from collections.abc import Sequence

import numpy as np
import onnxruntime

from edge_cil_runtime.backends.base import Backend, Graph, cpu_lanes
from edge_cil_runtime.threads import cores


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    has_parallel_form = True

    def __init__(self, graph: Graph, parallel: bool) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.lanes = cpu_lanes(parallel)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores() - self.lanes + 1  # each caller works beside the shared pool
        options.add_free_dimension_override_by_name("batch", 1)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores free between frames
        self._session = onnxruntime.InferenceSession(graph.path(".onnx"), options, ["CPUExecutionProvider"])

    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        feeds = (
            {"pixels": pixels[None], "norms": norms, "adapter": (self.no_adapter if adapter is None else adapter)[None]}
            for adapter in adapters
        )
        return np.concatenate([self._session.run(None, feed)[0] for feed in feeds])


open_graph = OnnxRuntimeBackend
