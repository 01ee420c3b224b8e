"""TensorRT: builds an engine from the portable graph on the device, and runs it. None of it needs torch."""

from edge_cil_runtime.backends.base import Backend, Graph
from edge_cil_runtime.backends.tensorrt.backend import TensorRtBackend


def open_graph(graph: Graph, parallel: bool) -> Backend:
    return TensorRtBackend(graph)
