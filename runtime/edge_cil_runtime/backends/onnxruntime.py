"""ONNX Runtime on the CPU: the backend that runs everywhere."""

from collections.abc import Sequence

import numpy as np

from edge_cil_runtime.backends.base import Features, Pass
from edge_cil_runtime.backends.cpu import CpuEncoder, Engine
from edge_cil_runtime.backends.offline_cores import check_onnxruntime_imports
from edge_cil_runtime.threads import cores

SPIN_MICROSECONDS = 20  # the releases for Python 3.10 ignore this option


class OnnxRuntimeEncoder(CpuEncoder):
    name = "onnxruntime"

    def _load(self, callers: int) -> Engine:
        check_onnxruntime_imports()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores() - callers + 1  # each calling thread also computes, beside the pool
        options.add_free_dimension_override_by_name("batch", 1)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores free between frames
        # A thread that spins for long between operators halves the speed whenever another one needs its core.
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
        session = onnxruntime.InferenceSession(self._graph.path(".onnx"), options, ["CPUExecutionProvider"])
        self.outputs = frozenset(output.name for output in session.get_outputs())

        def run(one: Pass, norms: np.ndarray, outputs: Sequence[str]) -> Features:
            feed = {"pixels": one.picture[None], "norms": norms, "adapter": one.adapter[None]}
            return dict(zip(outputs, session.run(outputs, feed), strict=True))

        return run


open_graph = OnnxRuntimeEncoder
