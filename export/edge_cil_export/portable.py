"""The TensorRT graph on a machine without TensorRT: ONNX Runtime computes it, and loses what FP16 loses."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from edge_cil_runtime.backends.base import Encoder, Features, Graph, Pass
from edge_cil_runtime.backends.tensorrt.graphs import with_norms_input
from edge_cil_runtime.threads import cores

MOVES = {"Concat", "Constant", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


def rounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph in fp32, with each fp16 input and result rounded to fp16, and so to infinity where it overflows.

    Given an fp16 graph as it is, ONNX Runtime's CPU provider keeps fp32 from one operator to the next.
    """
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    graph, nodes = model.graph, []
    halves = {
        value.name
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }

    def round_off(source: str, result: str) -> None:
        nodes.append(helper.make_node("Cast", [source], [f"{source}.half"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{source}.half"], [result], to=TensorProto.FLOAT))

    inputs = {value.name: f"{value.name}.rounded" for value in graph.input if value.name in halves}
    for value in graph.input:
        if value.name in inputs:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            round_off(value.name, inputs[value.name])
    for node in graph.node:
        nodes.append(node)
        node.input[:] = [inputs.get(name, name) for name in node.input]
        for attribute in node.attribute:
            _widen(attribute.t)
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        for index, name in enumerate(node.output):
            if name in halves and node.op_type not in MOVES:
                node.output[index] = f"{name}.exact"
                round_off(node.output[index], name)
    for weight in graph.initializer:
        _widen(weight)
    widened = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    return helper.make_model(widened, opset_imports=model.opset_import, ir_version=model.ir_version)


def _widen(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT16:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """It takes fp32 where the graph takes fp16."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # keep every rounding
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(rounded(model).SerializeToString(), options, ["CPUExecutionProvider"])


class PortableEncoder(Encoder):
    name = "tensorrt"

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        content = with_norms_input(graph.path(".onnx").read_bytes(), graph.network)
        self._session = open_session(onnx.load_from_string(content))
        self.outputs = frozenset(output.name for output in self._session.get_outputs())

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        for picture, adapter in passes:
            feed = {"pixels": picture[None], "norms": norms, "adapter": adapter[None]}
            yield dict(zip(outputs, self._session.run(outputs, feed), strict=True))
