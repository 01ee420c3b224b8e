"""SmoothQuant (Xiao et al., 2023) on an ONNX graph: the same function, with activations that int8 holds better."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

PICTURES = 16
FLOOR = 0.1  # of the median channel's range, so that a channel that was idle on these pictures is not blown up


def smooth(model: onnx.ModelProto, feeds: Sequence[Mapping[str, np.ndarray]], leaving: Collection[str]) -> None:
    """A ViT has a few huge channels, which use up a tensor's one scale. Half of their size goes to the weights."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    readers = defaultdict(list)
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights and node.name not in leaving:
            readers[node.input[0]].append(node)
    for name, ranges in _channel_ranges(model, list(readers), feeds[-PICTURES:]).items():
        matrices = {node.input[1]: numpy_helper.to_array(weights[node.input[1]]) for node in readers[name]}
        row_ranges = np.abs(np.hstack(list(matrices.values()))).max(1)
        shift = np.sqrt(_floored(ranges) / _floored(row_ranges))
        for key, matrix in matrices.items():
            weights[key].CopyFrom(numpy_helper.from_array(matrix * shift[:, None], key))
        graph.initializer.append(numpy_helper.from_array(1 / shift, f"{name}/shift"))
        position = next(index for index, node in enumerate(graph.node) if node == readers[name][0])
        for node in readers[name]:
            node.input[0] = f"{name}/smooth"
        graph.node.insert(position, helper.make_node("Mul", [name, f"{name}/shift"], [f"{name}/smooth"]))


def _floored(ranges: np.ndarray) -> np.ndarray:
    return np.maximum(ranges, FLOOR * np.median(ranges) + 1e-6).astype(np.float32)


def _channel_ranges(
    model: onnx.ModelProto, names: list[str], feeds: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    model.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    del model.graph.output[1:]
    seen = [[np.abs(values).max((0, 1)) for values in session.run(names, dict(feed))] for feed in feeds]
    return {name: np.max(ranges, axis=0) for name, ranges in zip(names, zip(*seen, strict=True), strict=True)}
