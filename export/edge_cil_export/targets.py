"""The graph at each target's precisions."""

import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import onnx

from edge_cil_export.graph import trace_graph, trace_refittable
from edge_cil_export.smoothing import smooth
from edge_cil_runtime.errors import require
from edge_cil_runtime.model.exports import Precision
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.vit import ViT

Files = dict[str, bytes]  # by suffix
Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Target:
    precisions: tuple[Precision, ...]  # from the lowest
    build: Callable[[ViT, np.ndarray, Precision, Sequence[Feed]], Files]  # the array is the stored norms


def _float_products(graph: onnx.ModelProto, network: Network) -> list[str]:
    """The products that stay in float inside an int8 graph.

    An adapter's weights change between calls, so no scale suits them all. The last block's single class token costs
    next to nothing, and every answer hangs on it.
    """
    kept = (
        rf"/blocks\.\d+/MatMul_[23]|/blocks\.{network.backbone.depth - 1}/((query|project|expand|reduce)/)?MatMul(_1)?"
    )
    return [node.name for node in graph.graph.node if re.fullmatch(kept, node.name)]


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantisers draw progress on standard output, and log advice that does not apply to this graph."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _for_tensorrt(vit: ViT, norms: np.ndarray, precision: Precision, _: Sequence[Feed]) -> Files:
    return {".onnx": trace_refittable(vit, norms, half=precision == "fp16").SerializeToString()}


def _for_onnxruntime(vit: ViT, norms: np.ndarray, precision: Precision, feeds: Sequence[Feed]) -> Files:
    graph, network = trace_graph(vit, norms), vit.network
    if precision == "fp32":
        return {".onnx": graph.SerializeToString()}
    from onnxruntime.quantization import quantize_dynamic

    in_float = _float_products(graph, network)
    smooth(graph, feeds, leaving=in_float)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        with _quietly():
            quantize_dynamic(
                source,
                result,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,  # full 8-bit weights saturate on CPUs without int8 dot products
                nodes_to_exclude=in_float,
            )
        return {".onnx": result.read_bytes()}


def _for_openvino(vit: ViT, norms: np.ndarray, precision: Precision, feeds: Sequence[Feed]) -> Files:
    openvino = require("openvino", "openvino")

    graph, network = trace_graph(vit, norms), vit.network
    model = openvino.Core().read_model(graph.SerializeToString(), b"")
    size = network.preprocessing.size
    model.reshape({"pixels": [1, size, size, 3], "adapter": [1, *network.adapter_shape]})
    if precision == "int8":
        with _quietly():
            nncf = require("nncf", "train")
            estimators = require("nncf.quantization.range_estimator", "train").RangeEstimatorParametersSet
            model = nncf.quantize(
                model,
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=nncf.ModelType.TRANSFORMER,
                ignored_scope=nncf.IgnoredScope(names=_float_products(graph, network)),
                # Wider ranges than NNCF's own, which clip on classes and lighting that come after calibration.
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    activations_range_estimator_params=estimators.MINMAX,
                    smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.7),
                ),
            )
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(model, Path(folder, "graph.xml"), compress_to_fp16=precision == "fp16")
        return {path.suffix: path.read_bytes() for path in Path(folder).iterdir()}


TARGETS = {
    "onnxruntime": Target(("int8", "fp32"), _for_onnxruntime),
    "openvino": Target(("int8", "fp16", "fp32"), _for_openvino),
    "tensorrt": Target(("fp16", "fp32"), _for_tensorrt),  # int8 waits until it can be measured on a device
}
