"""Quantise the graph to int8, for ONNX Runtime and for OpenVINO."""

import logging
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
    return [
        node
        for node in graph.node
        if node.op_type == "MatMul" and (node.input[1] in adapter_weights or shapes[node.output[0]][-2].dim_value == 1)
    ]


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


@_without_chatter()
def quantise_for_openvino(model: Any, source: onnx.ModelProto, calibration: Sequence[Feed]) -> Any:
    """Return the OpenVINO model, which was read from `source`, with int8 weights and fixed activation ranges."""
    nncf = require("nncf", "train")
    estimators = require("nncf.quantization.range_estimator", "train").RangeEstimatorParametersSet
    return nncf.quantize(
        model,
        nncf.Dataset(calibration),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER,
        ignored_scope=nncf.Scope(names=[node.name for node in float_products(source.graph)]),
        # NNCF's default ranges are narrower, and clip on classes and lighting that calibration did not see.
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            activations_range_estimator_params=estimators.MINMAX,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.7),
        ),
    )
