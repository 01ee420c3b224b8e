"""Simulate the TensorRT graph with ONNX Runtime, with FP16's rounding and overflow, where TensorRT cannot run."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from edge_cil_runtime.backends.base import Encoder, Features, Graph, Pass
from edge_cil_runtime.backends.tensorrt.graphs import engine_graph, in_fp32
from edge_cil_runtime.threads import cores

# These operators only move values, so their results need no rounding.
MOVES = {"Concat", "Constant", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


def rounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph in FP32, with every FP16 input and result rounded to FP16. What overflows becomes infinite.

    ONNX Runtime would otherwise hide both, since it computes an FP16 graph in FP32. A LayerNorm that is fed FP16 is
    computed step by step, so that its squares overflow too. Only the sums inside an operator stay in FP32.
    """
    typed = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    halves = {
        value.name: value.type.tensor_type.shape
        for value in (*typed.input, *typed.value_info)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    model = onnx.load_from_string(in_fp32(model.SerializeToString()))
    graph = model.graph
    inputs = {value.name: f"{value.name}.rounded" for value in graph.input if value.name in halves}
    nodes = [node for source, result in inputs.items() for node in _round(source, result)]
    for node in graph.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
        result = node.output[0]
        if result not in halves or node.op_type in MOVES:
            nodes.append(node)
        elif node.op_type == "LayerNormalization":
            nodes += _layernorm_in_fp16(node, width=halves[result].dim[-1].dim_value)
        else:
            node.output[0] = f"{result}.exact"
            nodes += [node, *_round(node.output[0], result)]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _round(source: str, result: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [source], [f"{source}.half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{source}.half"], [result], to=TensorProto.FLOAT),
    ]


def _layernorm_in_fp16(node: onnx.NodeProto, width: int) -> list[onnx.NodeProto]:
    (tokens, scale, bias), prefix = node.input, node.output[0]
    nodes: list[onnx.NodeProto] = []

    def constant(values: np.ndarray) -> str:
        name = f"{prefix}.{len(nodes)}"
        nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values.astype(np.float32))))
        return name

    def step(operator: str, *inputs: str) -> str:
        name = f"{prefix}.{len(nodes)}"
        nodes.extend([helper.make_node(operator, inputs, [f"{name}.exact"]), *_round(f"{name}.exact", name)])
        return name

    averaging = constant(np.full((width, 1), 1 / width))
    epsilon = constant(np.array(helper.get_node_attr_value(node, "epsilon")))
    centred = step("Sub", tokens, step("MatMul", tokens, averaging))
    variance = step("MatMul", step("Mul", centred, centred), averaging)
    normalised = step("Div", centred, step("Sqrt", step("Add", variance, epsilon)))
    result = step("Add", step("Mul", normalised, scale), bias)
    return [*nodes, helper.make_node("Identity", [result], node.output)]


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Return a session that simulates the graph. It takes FP32 inputs where the graph takes FP16."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # keep every rounding
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(rounded(model).SerializeToString(), options, ["CPUExecutionProvider"])


class SimulatedEncoder(Encoder):
    """Simulates the graph that a device would build its TensorRT engine from."""

    name = "tensorrt"

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        content = engine_graph(graph.path(".onnx").read_bytes(), graph.network, graph.export.with_layernorm("input"))
        self._session = open_session(onnx.load_from_string(content))
        self.outputs = frozenset(output.name for output in self._session.get_outputs())

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        for picture, adapter in passes:
            feed = {"pixels": picture[None], "norms": norms, "adapter": adapter[None]}
            yield dict(zip(outputs, self._session.run(outputs, feed), strict=True))
