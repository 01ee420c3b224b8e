"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import Settings, setting

SAMPLES = 160  # real images: half calibrate int8, and the graph is checked on the other half


@dataclass(frozen=True)
class ExportSettings(Settings):
    target: Literal["auto", "tensorrt", "openvino", "onnxruntime"] = setting(
        "auto", "The backend to export for; auto is every one that is installed."
    )
    precision: Literal["auto", "fp32", "fp16", "int8"] = setting(
        "auto", "Precision of the exported graphs; auto is the lowest that passes its check."
    )
    layernorm: Literal["refit", "input"] | None = setting(
        None, "How TensorRT receives adapted LayerNorm values.  [default: as in the last export, else refit]"
    )
