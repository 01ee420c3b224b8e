"""SmoothQuant (Xiao et al., 2023) on an ONNX graph: the same function, with activations that suit int8 better."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

PICTURES = 16  # the last ones of the calibration set, which include the test inputs
MIN_RANGE = 0.1  # as a fraction of the median range, so that a channel that was idle here is not amplified
MAX_RANGE = 6  # in median ranges, after smoothing; a ViT has channels of 100, which an even split leaves too large


def smooth(model: onnx.ModelProto, feeds: Sequence[Mapping[str, np.ndarray]], skip: Collection[str]) -> None:
    """Rescale the input of every product with constant weights, except the nodes named in `skip`.

    A ViT has a few very large channels, which would set the one int8 scale of a whole tensor. This divides each
    channel by a factor, and multiplies the weights that read it by the same factor.
    """
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    readers = defaultdict(list)
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights and node.name not in skip:
            readers[node.input[0]].append(node)
    for name, ranges in _channel_ranges(model, list(readers), feeds[-PICTURES:]).items():
        matrices = {node.input[1]: numpy_helper.to_array(weights[node.input[1]]) for node in readers[name]}
        row_ranges = np.abs(np.hstack(list(matrices.values()))).max(1)
        factors = np.sqrt(_floored(ranges) / _floored(row_ranges))
        factors = np.maximum(factors, ranges / (MAX_RANGE * np.median(_floored(ranges) / factors)))
        for key, matrix in matrices.items():
            weights[key].CopyFrom(numpy_helper.from_array(matrix * factors[:, None], key))
        graph.initializer.append(numpy_helper.from_array(1 / factors, f"{name}/factors"))
        position = next(index for index, node in enumerate(graph.node) if node == readers[name][0])
        for node in readers[name]:
            node.input[0] = f"{name}/smooth"
        graph.node.insert(position, helper.make_node("Mul", [name, f"{name}/factors"], [f"{name}/smooth"]))


def _floored(ranges: np.ndarray) -> np.ndarray:
    return np.maximum(ranges, MIN_RANGE * np.median(ranges) + 1e-6).astype(np.float32)


def _channel_ranges(
    model: onnx.ModelProto, names: list[str], feeds: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    model.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    del model.graph.output[-len(names) :]
    seen = [
        [np.abs(values).reshape(-1, values.shape[-1]).max(0) for values in session.run(names, dict(feed))]
        for feed in feeds
    ]
    return {name: np.max(ranges, axis=0) for name, ranges in zip(names, zip(*seen, strict=True), strict=True)}
