"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import Settings, setting


@dataclass(frozen=True)
class ExportSettings(Settings):
    target: Literal["auto", "tensorrt", "openvino", "onnxruntime"] = setting("auto", "auto is each one installed here.")
    precision: Literal["auto", "fp32", "fp16", "int8"] = setting("auto", "auto is the lowest that passes its check.")
