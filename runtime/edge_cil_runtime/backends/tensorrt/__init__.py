"""TensorRT: builds an engine from the portable ONNX graph on the device, and runs it. None of this needs torch."""

from edge_cil_runtime.backends.tensorrt.encoder import TensorRtEncoder

open_graph = TensorRtEncoder
