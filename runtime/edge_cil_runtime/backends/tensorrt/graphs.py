"""Changes to the exported ONNX graph that a device can make without torch."""

from typing import Any

import numpy as np

from edge_cil_runtime.backends.tensorrt.library import import_dependency
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.model.manifest import Network


def norm_names(network: Network) -> list[str]:
    """Return the name of the graph's weight for each row of `norms`."""
    if timm := network.backbone.timm:
        return [f"norms.{row}" for row in range(len(timm.norm_widths))]
    layers = [f"blocks.{block}.norm{number}" for block in range(network.backbone.depth) for number in (1, 2)]
    return [f"{layer}.{part}" for layer in (*layers, "norm") for part in ("weight", "bias")]


def engine_graph(content: bytes, network: Network, export: Export) -> bytes:
    """Return the graph to build for the export's precision and LayerNorm mode. Its LayerNorms are always FP32."""
    content = in_fp32(content) if export.precision == "fp32" else with_fp32_layernorm(content, network)
    return with_norms_input(content, network) if export.layernorm == "input" else content


def with_norms_input(content: bytes, network: Network) -> bytes:
    """Replace the LayerNorm weights, which would need a refit to change, by the rows of a new input."""
    onnx = import_dependency("onnx")
    model, names = onnx.load_from_string(content), norm_names(network)
    graph, helper = model.graph, onnx.helper
    dtype = onnx.TensorProto.FLOAT
    for weight in [weight for weight in graph.initializer if weight.name in names]:
        row, dtype, [length] = names.index(weight.name), weight.data_type, weight.dims
        padded = weight.name if length == network.backbone.width else f"{weight.name}.padded"
        if padded != weight.name:
            graph.initializer.append(onnx.numpy_helper.from_array(np.arange(length, dtype=np.int32), f"columns.{row}"))
            graph.node.insert(0, helper.make_node("Gather", [padded, f"columns.{row}"], [weight.name]))
        graph.node.insert(0, helper.make_node("Gather", ["norms", f"row.{row}"], [padded], f"/norms/{row}"))
        weight.CopyFrom(helper.make_tensor(f"row.{row}", onnx.TensorProto.INT32, [], [row]))
    graph.input.append(helper.make_tensor_value_info("norms", dtype, network.norms_shape))
    return model.SerializeToString()


def in_fp32(content: bytes) -> bytes:
    """Widen every FP16 tensor and cast to FP32. The weights keep their FP16 rounding, which cannot overflow."""
    onnx = import_dependency("onnx")
    model, types = onnx.load_from_string(content), onnx.TensorProto
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == types.FLOAT16:
            value.type.tensor_type.elem_type = types.FLOAT
    for weight in graph.initializer:
        _widen(onnx, weight)
    for node in graph.node:
        for attribute in node.attribute:
            _widen(onnx, attribute.t)
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", types.FLOAT16):
                attribute.i = types.FLOAT
    return model.SerializeToString()


def with_fp32_layernorm(content: bytes, network: Network) -> bytes:
    """Put casts around each LayerNorm of an early export, which computed them in FP16.

    In a strongly typed network, a layer's precision follows its inputs, and the square of 256 overflows FP16.
    """
    onnx = import_dependency("onnx")
    model, types, names = onnx.load_from_string(content), onnx.TensorProto, norm_names(network)
    graph = model.graph
    weights = [weight for weight in graph.initializer if weight.name in names and weight.data_type == types.FLOAT16]
    if not weights:
        return content
    for weight in weights:
        _widen(onnx, weight)
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "LayerNormalization":
            continue
        result, node.output[0] = node.output[0], f"{node.output[0]}.fp32"
        graph.node.insert(index + 1, onnx.helper.make_node("Cast", [node.output[0]], [result], to=types.FLOAT16))
        for position, source in enumerate(node.input):
            if source not in names:
                node.input[position] = widened = f"{result}.input{position}"
                graph.node.insert(index, onnx.helper.make_node("Cast", [source], [widened], to=types.FLOAT))
    del graph.value_info[:]
    return model.SerializeToString()


def _widen(onnx: Any, tensor: Any) -> None:
    if tensor.data_type == onnx.TensorProto.FLOAT16:
        values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
