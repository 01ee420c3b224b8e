"""Trace the network to one FP32 ONNX graph, and derive each target's graph from it. No class is part of a graph."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset18 as op
from torch import Tensor, nn

from edge_cil_runtime.backends.tensorrt.graphs import norm_names
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.base import FrozenBackbone

OPSET = 18  # the oldest that torch's exporter writes; TensorRT 10.3 reads up to 20
IR_VERSION = 8  # the file format that came with that opset
OUTPUTS = ("embedding", "patches")

_last_trace: dict[Network, onnx.ModelProto] = {}


class _AllOutputs(nn.Module):
    def __init__(self, backbone: FrozenBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor, adapter: Tensor, norms: Sequence[Tensor] = ()) -> list[Tensor]:
        results = self.backbone.encode(pixels, norms, adapter, OUTPUTS)
        return [results[name] for name in OUTPUTS]


def trace_once(backbone: FrozenBackbone) -> onnx.ModelProto:
    """Return `trace(backbone)`, which must not be changed. Tracing takes seconds, so the last result is kept."""
    if backbone.network not in _last_trace:  # a network's description includes the digest of its weights
        _last_trace.clear()
        _last_trace[backbone.network] = trace(backbone)
    return _last_trace[backbone.network]


def trace(backbone: FrozenBackbone) -> onnx.ModelProto:
    """Return the graph that the others are derived from.

    The inputs are `pixels` [batch, size, size, 3] uint8, `adapter` [batch, ...], and each LayerNorm scale and bias
    under its own name. If those were traced as weights, the exporter would merge the ones with equal values.
    """
    network, names = backbone.network, norm_names(backbone.network)
    size, batch, aten = network.preprocessing.size, torch.export.Dim("batch"), torch.ops.aten
    example = (  # of two pictures, because torch treats a size of 1 as a constant
        torch.zeros(2, size, size, 3, dtype=torch.uint8),
        torch.zeros(2, *network.adapter_shape),
        [torch.zeros(width) for width in network.backbone.norm_widths],
    )
    arguments = 3 if names else 2  # with an empty list, the exporter would not name the batch axis
    translations: dict[Any, Any] = {aten.gelu.default: _gelu}
    if not network.backbone.timm:  # timm's attention may have a mask or a scale of its own
        translations[aten.scaled_dot_product_attention.default] = _attention
    program = torch.onnx.export(
        _AllOutputs(backbone).eval(),
        example[:arguments],
        input_names=["pixels", "adapter", *names],
        output_names=OUTPUTS,
        dynamic_shapes=({0: batch}, {0: torch.export.Dim.DYNAMIC}, [{}] * len(names))[:arguments],
        custom_translation_table=translations,
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    # The exporter's notes hold stack traces, with the paths of this installation.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    # No size here is zero, and ONNX Runtime does not merge reshapes that have the attribute `allowzero`.
    for node in graph.node:
        if node.op_type == "Reshape":
            node.ClearField("attribute")
    model.ir_version = IR_VERSION
    return model


def _attention(query: Any, key: Any, value: Any, attn_mask: None = None) -> Any:
    """Write attention as the pattern that TensorRT and OpenVINO fuse, with its scale as one constant."""
    scaled = op.Mul(query, _constant(query.shape[-1] ** -0.5))
    return op.MatMul(op.Softmax(op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2])), axis=-1), value)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Write GELU in an order that ONNX Runtime fuses into one operator. It does not fuse the exporter's own."""
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(_constant(0.044715), op.Mul(x, op.Mul(x, x))))
        curve = op.Tanh(op.Mul(_constant(math.sqrt(2 / math.pi)), cubic))
    else:
        curve = op.Erf(op.Div(x, _constant(math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(curve, _constant(1.0))), _constant(0.5))


def _constant(value: float) -> Any:
    return op.Constant(value_float=value)


def for_cpu(traced: onnx.ModelProto, network: Network) -> onnx.ModelProto:
    """Return the graph with all LayerNorm values as one input, `norms`."""
    model, names = copy.deepcopy(traced), norm_names(network)
    graph = model.graph
    del graph.input[2:]
    graph.input.append(helper.make_tensor_value_info("norms", TensorProto.FLOAT, network.norms_shape))
    pieces: dict[str, int] = {}  # the lengths of the flat input's parts
    for name, width in zip(names, network.backbone.norm_widths, strict=True):
        pieces |= {name: width, f"{name}.padding": network.backbone.width - width}
    if pieces := {name: length for name, length in pieces.items() if length}:
        for name, values in (("norms.flat_shape", [-1]), ("norms.lengths", list(pieces.values()))):
            graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        flatten = helper.make_node("Reshape", ["norms", "norms.flat_shape"], ["norms.flat"], "flatten_norms")
        graph.node.insert(0, flatten)
        graph.node.insert(1, helper.make_node("Split", ["norms.flat", "norms.lengths"], list(pieces), "split_norms"))
    return model


def for_tensorrt(traced: onnx.ModelProto, network: Network, norms: np.ndarray, half: bool) -> onnx.ModelProto:
    """Return the graph with each LayerNorm scale and bias as a named FP32 weight, which an engine can refit."""
    model = copy.deepcopy(traced)
    del model.graph.input[2:]
    for row, name, width in zip(norms, norm_names(network), network.backbone.norm_widths, strict=False):
        model.graph.initializer.append(numpy_helper.from_array(row[:width], name))
    if half:
        _convert_to_fp16(model.graph)
    onnx.checker.check_model(model, full_check=True)
    return model


def _convert_to_fp16(graph: onnx.GraphProto) -> None:
    """Compute everything in FP16 except LayerNorm. The outputs are FP32.

    TensorRT takes each layer's precision from its inputs. LayerNorm squares its input, and a ViT has activations
    above 256, whose squares overflow FP16.
    """
    nodes = []
    for output in graph.output:
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [f"{name}.fp16" if name == output.name else name for name in names]
    fp32_weights = {name for node in graph.node if node.op_type == "LayerNormalization" for name in node.input[1:]}
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT and weight.name not in fp32_weights:
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name))
    for value in graph.input:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for node in graph.node:
        if node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == TensorProto.FLOAT:
            nodes.append(_cast(node.input[0], node.output[0], TensorProto.FLOAT16))
        elif node.op_type == "LayerNormalization":
            source, result = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{result}.input", f"{result}.fp32"
            before = _cast(source, node.input[0], TensorProto.FLOAT)
            nodes += [before, node, _cast(node.output[0], result, TensorProto.FLOAT16)]
        else:
            nodes.append(node)
    nodes += [_cast(f"{output.name}.fp16", output.name, TensorProto.FLOAT) for output in graph.output]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def _cast(source: str, result: str, element_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], f"cast.{result}", to=element_type)
