"""Each job's settings, with their defaults stated once. The command line builds its options from these."""

import os
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from edge_cil_runtime.errors import EdgeCilError

Method = Literal["cascade", "dpta", "plastic", "simplecil", "ranpac"]
Tuning = Literal["adapter", "vpt", "ssf"]
BackendName = Literal["auto", "tensorrt", "openvino", "onnxruntime", "torch"]
AdaptMode = Literal["continual", "plastic", "off"]
ItemMode = Literal["one", "many"]

DEFAULT_REJECT_RATE = 0.03  # the fraction of photos of known classes that a model calls unknown

KINDS: dict[type, tuple[Any, str]] = {  # what a setting of each type accepts
    bool: (bool, "True or False"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str | os.PathLike, "text"),
}


def setting(default: Any, help: str, *, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


def plain_type(annotation: Any) -> Any:
    """Return `X` for both `X` and `X | None`."""
    return annotation if get_origin(annotation) is Literal else (get_args(annotation) or (annotation,))[0]


@dataclass(frozen=True)
class Settings:
    """Validates itself when it is built. It does not use pydantic, whose import would slow down `--help`."""

    def __new__(cls, *_: object, **options: object) -> Any:
        names = [spec.name for spec in fields(cls)]
        if unknown := [name for name in options if name not in names]:
            raise EdgeCilError(f"there is no option {unknown[0]!r}; choose from {', '.join(names)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, kind = getattr(self, spec.name), plain_type(spec.type)
            if value is None and spec.default is None:
                continue
            accepted, description = KINDS.get(kind, (object, ""))
            if not (value in (True, False) if kind is bool else isinstance(value, accepted)):
                raise EdgeCilError(f"{spec.name} must be {description}, not {value!r}")
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise EdgeCilError(f"{spec.name} must be one of {', '.join(get_args(kind))}, not {value!r}")
            least, most = spec.metadata.get("least"), spec.metadata.get("most")
            if least is not None and not value >= least:
                raise EdgeCilError(f"{spec.name} must be at least {least}, not {value}")
            if most is not None and not value <= most:
                raise EdgeCilError(f"{spec.name} must be at most {most}, not {value}")


@dataclass(frozen=True)
class LoadSettings(Settings):
    backend: BackendName = setting("auto", "The engine. auto takes the fastest export that runs here, or else torch.")
    top_k: int = setting(5, "How many classes the adapters re-rank, and the records list.", least=1)
    budget_ms: float | None = setting(
        None, "The time within which each frame must be answered.", least=0.001, most=3_600_000
    )


@dataclass(frozen=True)
class StreamSettings(Settings):
    adapt: AdaptMode | None = setting(None, "Test-time adaptation.  [default: continual; off for folders]")
    realtime: bool = setting(False, "Play a file at its frame rate, and drop frames as a camera would.")
    reuse: bool = setting(True, "Repeat the last answer while the picture stands still.")
    smooth: bool = setting(True, "Hold a steady label through near ties of up to 0.6 seconds.")
    fps: float = setting(
        30.0,
        "The frame rate of a source that states none, such as a folder or a snapshot URL.",
        least=0.001,
        most=10_000,
    )
    dwell: float | None = setting(
        None, "Hold a state: change the label only once another has lasted this many seconds.", least=0, most=86_400
    )
    items: ItemMode | None = setting(
        None, "Report each thing once. one is for a scale or a gate; many finds and follows several objects."
    )


@dataclass(frozen=True)
class PlasticSettings(Settings):
    """The settings of PLASTIC's test-time step. The defaults are the paper's.

    `kl_weight=0` gives MEMO. With `views=1` and `reset=False` as well, it gives TENT. `steps=0` only averages views.

    Args:
        views, steps, batch, lr, kl_weight, momentum, temperature, reset, parameters, sar: As the `--plastic-` options
            of `edge-cil run --help`.

    Example:
        >>> model.stream("belt.mp4", adapt="plastic", plastic=edge_cil.PlasticSettings(views=4))
    """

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


@dataclass(frozen=True)
class OutputSettings(Settings):
    jsonl: str | None = setting(None, "Write a JSON line for each frame to this file, or to - for standard output.")
    save_video: str | None = setting(None, "Write an annotated video to this file.")
    save_uncertain: str | None = setting(None, "Keep unknown and doubtful frames in this folder, for teaching.")
    uncertain_mb: float = setting(200.0, "The size in MB at which --save-uncertain stops saving.", least=0)
    save_items: str | None = setting(None, "Keep each item's picture in this folder, sorted by label.")
    items_mb: float = setting(1000.0, "The size in MB at which --save-items stops saving.", least=0)
    totals: str | None = setting(None, "Keep the items' totals in this file.  [default: a camera's, with the model]")
    reset_totals: bool = setting(False, "Count from zero, and not from the totals that were kept.")
    webhook: str | None = setting(None, "POST each item, change of state and total to this URL.")
    web: str | None = setting(None, "Serve the live page and the HTTP API, by default on 127.0.0.1:8080.")
    token: str | None = setting(
        None, "The token that --web asks of clients. On a network address, one is made by default."
    )
    sync: str | None = setting(None, "Stay in step with the device at this URL, using --token.")
    mqtt: str | None = setting(
        None, "Publish labels, items and totals to mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/TOPIC]."
    )
    mqtt_ca: str | None = setting(None, "Trust this certificate authority for mqtts://, instead of the system's.")
