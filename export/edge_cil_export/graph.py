"""The network as one ONNX graph. LayerNorm values and the adapter are inputs, and no class is part of it."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch

from edge_cil_runtime.backends.tensorrt.graphs import norm_names
from edge_cil_runtime.network.vit import ViT

OPSET = 17  # the first with LayerNormalization, which keeps its statistics in fp32


def trace_graph(vit: ViT, norms: np.ndarray) -> onnx.ModelProto:
    """Inputs: pixels [batch, size, size, 3] uint8, norms, adapter [batch, ...]. Output: embedding [batch, width]."""
    return _trace(vit, norms, batched=("pixels", "adapter", "embedding"))


def trace_refittable(vit: ViT, norms: np.ndarray, half: bool) -> onnx.ModelProto:
    """For TensorRT. Inputs: pixels [1, size, size, 3] uint8, adapter [batch, ...]. Output: fp32 [batch, width].

    The one picture fans out at the first adapter, so that a batch shares the blocks before it.
    """
    model = _trace(copy.deepcopy(vit).half() if half else vit, norms, batched=("adapter", "embedding"))
    _name_norms(model.graph, norm_names(vit.network), norms.astype(np.float16 if half else np.float32))
    if half:
        [last] = (node for node in model.graph.node if "embedding" in node.output)
        last.output[0] = "narrow_embedding"
        model.graph.node.append(onnx.helper.make_node("Cast", last.output, ["embedding"], to=onnx.TensorProto.FLOAT))
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.checker.check_model(model)
    return model


def _name_norms(graph: onnx.GraphProto, names: list[str], norms: np.ndarray) -> None:
    """Replace the input by a weight for each row. Traced as weights, rows of equal value would have been merged."""
    [split] = (node for node in graph.node if "norms" in node.input)
    name_of = dict(zip(split.output, names, strict=True))
    squeezes = [node for node in graph.node if node.input and node.input[0] in name_of]
    renamed = {node.output[0]: name_of[node.input[0]] for node in squeezes}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    needed = {"embedding"}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    graph.input.remove(next(one for one in graph.input if one.name == "norms"))
    graph.initializer.extend(map(onnx.numpy_helper.from_array, norms, names))


def _trace(vit: ViT, norms: np.ndarray, batched: tuple[str, ...]) -> onnx.ModelProto:
    size = vit.network.preprocessing.size
    example = (
        torch.zeros(1, size, size, 3, dtype=torch.uint8),
        vit.mean.new_tensor(norms),
        vit.mean.new_zeros(1, *vit.network.adapter_shape),
    )
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the sizes that we mean to be constants
        torch.onnx.export(
            vit,
            example,
            file,  # type: ignore[arg-type]
            dynamo=False,  # the tracer keeps the modules' names on the nodes, which quantisation selects by
            opset_version=OPSET,
            input_names=["pixels", "norms", "adapter"],
            output_names=["embedding"],
            dynamic_axes={name: {0: "batch"} for name in batched},
        )
    return onnx.load_from_string(file.getvalue())
