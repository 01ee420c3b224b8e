"""Each job's settings, with their defaults stated once. The CLI builds its options from these."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from edge_cil_runtime.errors import EdgeCilError

Method = Literal["cascade", "dpta", "plastic", "simplecil", "ranpac"]
Tuning = Literal["adapter", "vpt", "ssf"]
BackendName = Literal["auto", "tensorrt", "openvino", "onnxruntime", "torch"]
AdaptMode = Literal["continual", "plastic", "off"]

DEFAULT_REJECT_RATE = 0.03  # the fraction of photos of known classes that a model calls unknown


def setting(default: Any, help: str, *, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


def plain_type(annotation: Any) -> Any:
    """`X` for both `X` and `X | None`."""
    return annotation if get_origin(annotation) is Literal else (get_args(annotation) or (annotation,))[0]


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for spec in fields(self):
            value, kind = getattr(self, spec.name), plain_type(spec.type)
            if value is None:
                continue
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise EdgeCilError(f"{spec.name} must be one of {', '.join(get_args(kind))}, not {value!r}")
            least, most = spec.metadata.get("least"), spec.metadata.get("most")
            if least is not None and not value >= least:
                raise EdgeCilError(f"{spec.name} must be at least {least}, not {value}")
            if most is not None and not value <= most:
                raise EdgeCilError(f"{spec.name} must be at most {most}, not {value}")


@dataclass(frozen=True)
class LoadSettings(Settings):
    backend: BackendName = setting("auto", "auto is the fastest exported one that runs here, else torch.")
    top_k: int = setting(5, "Candidates that adapters re-rank, and the length of top.", least=1)
    budget_ms: float | None = setting(None, "Bound on each frame's latency.", least=0.001, most=3_600_000)


@dataclass(frozen=True)
class StreamSettings(Settings):
    adapt: AdaptMode | None = setting(None, "Test-time adaptation.  [default: continual; off for folders]")
    realtime: bool = setting(False, "Play a file at its frame rate, and drop frames as a camera would.")
    reuse: bool = setting(True, "Repeat the last answer while the picture stands still.")
    smooth: bool = setting(True, "Hold the label through brief flickers.")
    fps: float = setting(30.0, "The frame rate at which a folder plays.", least=0.001, most=10_000)


@dataclass(frozen=True)
class PlasticSettings(Settings):
    """The paper's values. MEMO is kl_weight 0; TENT is that with one view and no reset; steps 0 only averages views."""

    views: int = setting(8, "Augmented views of each image; 1 is the image itself.", least=1, most=256)
    steps: int = setting(1, "Gradient steps on each batch.", least=0, most=100)
    batch: int = setting(16, "Images in a batch.", least=1, most=1024)
    lr: float = setting(0.01, "The learning rate.", least=0)
    kl_weight: float = setting(0.1, "The weight of the KL divergence to the teacher.", least=0)
    momentum: float = setting(0.99, "The teacher's momentum.", least=0, most=1)
    temperature: float = setting(1.0, "Divides the calibrated logits in the loss.", least=0.001)
    reset: bool = setting(True, "Return the student to the stored values after each batch.")
    parameters: Literal["norms", "adapter", "biases", "all"] = setting("norms", "What a step changes.")
    sar: bool = setting(False, "Take SAR's step: sharpness-aware, on reliable images only.")
