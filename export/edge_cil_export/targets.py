"""Build the files of each target, at each of its precisions, from the traced graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from edge_cil_export.graph import for_cpu, for_tensorrt
from edge_cil_export.quantisation import Feed, quantise_for_onnxruntime, quantise_for_openvino
from edge_cil_runtime.errors import require
from edge_cil_runtime.model.exports import Precision
from edge_cil_runtime.model.manifest import Network

Files = dict[str, bytes]  # by suffix


@dataclass(frozen=True)
class BuildInputs:
    """All that a target's files are built from."""

    traced: onnx.ModelProto
    network: Network
    norms: np.ndarray
    calibration: Sequence[Feed]
    scratch: Path  # a folder for the libraries that can only write their results to a file


@dataclass(frozen=True)
class Target:
    precisions: tuple[Precision, ...]  # from the lowest
    build: Callable[[BuildInputs, Precision], Files]


def _build_tensorrt(source: BuildInputs, precision: Precision) -> Files:
    model = for_tensorrt(source.traced, source.network, source.norms, half=precision == "fp16")
    return {".onnx": model.SerializeToString()}


def _build_onnxruntime(source: BuildInputs, precision: Precision) -> Files:
    model = for_cpu(source.traced, source.network)
    if precision == "fp32":
        return {".onnx": model.SerializeToString()}
    result = source.scratch / "graph.onnx"
    quantise_for_onnxruntime(model, source.calibration, result)
    return {".onnx": result.read_bytes()}


def _build_openvino(source: BuildInputs, precision: Precision) -> Files:
    openvino = require("openvino", "openvino")
    graph, size = for_cpu(source.traced, source.network), source.network.preprocessing.size
    model = openvino.Core().read_model(graph.SerializeToString(), b"")
    shapes = {"pixels": [1, size, size, 3], "adapter": [1, *source.network.adapter_shape]}
    used = {port.any_name for port in model.inputs}  # OpenVINO drops the others
    model.reshape({name: shapes[name] for name in used & shapes.keys()})
    if precision == "int8":
        model = quantise_for_openvino(
            model, graph, [{name: feed[name] for name in used} for feed in source.calibration]
        )
    openvino.save_model(model, source.scratch / "graph.xml", compress_to_fp16=precision == "fp16")
    return {path.suffix: path.read_bytes() for path in source.scratch.glob("graph.*")}


TARGETS = {
    "onnxruntime": Target(("int8", "fp32"), _build_onnxruntime),
    "openvino": Target(("int8", "fp16", "fp32"), _build_openvino),
    "tensorrt": Target(("fp16", "fp32"), _build_tensorrt),  # int8 is left out until it can be measured on a device
}
