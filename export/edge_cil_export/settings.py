"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import Settings, setting

SAMPLES = 160  # half to calibrate on, and half to check on


@dataclass(frozen=True)
class ExportSettings(Settings):
    target: Literal["auto", "tensorrt", "openvino", "onnxruntime"] = setting("auto", "auto is each one installed here.")
    precision: Literal["auto", "fp32", "fp16", "int8"] = setting("auto", "auto is the lowest that passes its check.")
    layernorm: Literal["refit", "input"] | None = setting(
        None, "How TensorRT gets adapted LayerNorm values.  [default: as before, at first refit]"
    )
