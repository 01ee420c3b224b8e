"""Quantise the graph to int8, for ONNX Runtime and for OpenVINO."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from edge_cil_export.smoothing import smooth
from edge_cil_runtime.errors import require

Feed = dict[str, np.ndarray]  # the inputs of one pass, by name


def float_products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Find the matrix products that stay in float, from what feeds them and from their shapes.

    An adapter's weights change between calls, so no one scale suits them. The products on the last block's single
    class token cost almost nothing, and every answer depends on them.
    """
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    adapter_weights = _computed_from(graph, "adapter") - _computed_from(graph, "pixels")
    single = {name for name, shape in shapes.items() if len(shape) > 1 and shape[-2].dim_value == 1}
    products = (node for node in graph.node if node.op_type == "MatMul")
    return [node for node in products if node.input[1] in adapter_weights or node.output[0] in single]


def is_convolutional(graph: onnx.GraphProto) -> bool:
    """Return whether convolutions hold more of the weights than the products that run on every patch."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    convolutions, products = (
        sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type == kind) for kind in ("Conv", "MatMul")
    )
    return convolutions > products


def _computed_from(graph: onnx.GraphProto, source: str) -> set[str]:
    values = {source}
    for node in graph.node:  # ONNX keeps them in topological order
        if not values.isdisjoint(node.input):
            values.update(node.output)
    return values


@contextmanager
def _without_chatter() -> Iterator[None]:
    """Hide the quantisers' progress bars and logged advice. Python warnings, such as deprecations, still show."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@_without_chatter()
def quantise_for_onnxruntime(model: onnx.ModelProto, calibration: Sequence[Feed], result: Path) -> None:
    """Smooth the model in place, and save it with int8 weights. Activation ranges are found anew in each pass."""
    from onnxruntime.quantization import quantize_dynamic

    if is_convolutional(model.graph):
        return _quantise_with_fixed_ranges(model, calibration, result)
    in_float = [node.name for node in float_products(model.graph)]
    smooth(model, calibration, skip=in_float)
    quantize_dynamic(
        model,
        result,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,  # full 8-bit weights saturate on CPUs without int8 dot products
        nodes_to_exclude=in_float,
    )


def _quantise_with_fixed_ranges(model: onnx.ModelProto, calibration: Sequence[Feed], result: Path) -> None:
    """ONNX Runtime's int8 convolutions are fast only with ranges that are known beforehand."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        feeds = iter(calibration)

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    quantize_static(
        model,
        result,
        Reader(),
        op_types_to_quantize=["Conv", "Relu", "Clip", "MaxPool"],
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
    )


@_without_chatter()
def quantise_for_openvino(model: Any, source: onnx.ModelProto, calibration: Sequence[Feed]) -> Any:
    """Return the OpenVINO model, which was read from `source`, with int8 weights and fixed activation ranges."""
    nncf = require("nncf", "train")
    estimators = require("nncf.quantization.range_estimator", "train").RangeEstimatorParametersSet
    return nncf.quantize(
        model,
        nncf.Dataset(calibration),
        subset_size=len(calibration),
        model_type=None if is_convolutional(source.graph) else nncf.ModelType.TRANSFORMER,
        ignored_scope=nncf.Scope(names=[node.name for node in float_products(source.graph)]),
        # NNCF's default ranges are narrower, and clip on classes and lighting that calibration did not see.
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            activations_range_estimator_params=estimators.MINMAX,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.7),
        ),
    )
