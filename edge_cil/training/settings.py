"""The settings of training."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import Method, Settings, Tuning, setting

CLASSES_PER_TASK = 10
DEFAULT_BACKBONE, DEFAULT_SIZE = "convnext_tiny.fb_in22k", 192


@dataclass(frozen=True)
class TrainSettings(Settings):
    tasks: int | None = setting(
        None, f"Tasks to split new classes into.  [default: {CLASSES_PER_TASK} classes each]", least=1
    )
    method: Method = setting("cascade", "How a new model answers.")
    backbone: str = setting(DEFAULT_BACKBONE, "A new model's backbone: a timm name, or a folder.")
    size: int | None = setting(
        None,
        f"The side of its input, in pixels.  [default: its own; {DEFAULT_SIZE} for the default backbone]",
        least=32,
        most=2048,
    )
    depth: int | None = setting(None, "Keep only this many first blocks of a ViT.  [default: all]", least=1)
    patch_blocks: str | None = setting(
        None, "The blocks of a ViT that give patch features, such as 4,6,8.  [default: one, at two thirds]"
    )
    rank: int = setting(16, "The width of a new model's adapters, or the number of its prompts.", least=1)
    blocks: int | None = setting(
        None, "Adapt only this many last blocks.  [default: all; two thirds of a ConvNeXt]", least=1
    )
    tuning: Tuning = setting("adapter", "What a new model trains for each task.")
    preprocessing: Literal["whole", "papers"] = setting("whole", "Use the whole frame, or the papers' centre crop.")
    first_adapter: bool = setting(False, "Run a new model's first pass through its first task's adapter.")
    epochs: int = setting(6, "Passes over a task's images; 0 trains no adapter.", least=0)
    trial: bool = setting(True, "Train an adapter only if a quick trial shows that it helps. --epochs turns this off.")
    batch_size: int = setting(8, "Images in a training step.", least=1)
    head: Literal["prototypes", "linear", "cosine", "none"] = setting(
        "prototypes", "The temporary head that trains an adapter. The last three have the centre loss; none only that."
    )
    optimizer: Literal["adamw", "radam", "sgd"] = setting("adamw", "The adapter's optimiser.")
    lr: float = setting(0.03, "The learning rate, which decays along a cosine.", least=0)
    weight_decay: float = setting(5e-3, "The weight decay.", least=0)
    centre_weight: float = setting(1e-3, "The weight of the centre loss.", least=0)
    centre_lr: float = setting(1e-2, "The learning rate of the class centres.", least=0)
    min_crop: float = setting(0.25, "The smallest fraction of an image that a random crop shows.", least=0.001, most=1)
    flip: bool = setting(False, "Mirror half of the training images.")
    seed: int = setting(0, "Seeds the adapters and the augmentation.", least=0, most=2**31)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head == "none" and not self.centre_weight:
            raise EdgeCilError("with no head and a centre weight of 0 there is no loss to train by")
        if self.patch_blocks and not re.fullmatch(r" *[0-9]+ *(, *[0-9]+ *)*", self.patch_blocks):
            raise EdgeCilError(f"patch_blocks must be numbers with commas between them, not {self.patch_blocks!r}")

    @property
    def pretrained(self) -> tuple[str, int | None, int | None, tuple[int, ...]]:
        """The arguments of `load_pretrained`."""
        patch_blocks = tuple(map(int, self.patch_blocks.split(","))) if self.patch_blocks else ()
        return self.backbone, self.size, self.depth, patch_blocks


# The published methods do not follow the defaults above, which are the cascade's.
_PAPERS = {"blocks": None, "rank": 16, "epochs": 20, "min_crop": 0.05, "flip": True, "trial": False}
_DPTA = {  # its recipe for VTAB, the smallest of its data sets
    **_PAPERS,
    **{"first_adapter": False, "head": "linear", "centre_weight": 1e-3, "centre_lr": 1e-2},
    **{"optimizer": "radam", "lr": 0.03, "weight_decay": 5e-3, "batch_size": 16},
}
_FIRST_TASK_ONLY = {
    **_PAPERS,
    **{"first_adapter": True, "head": "cosine", "centre_weight": 0.0, "centre_lr": 0.0},
    **{"optimizer": "sgd", "lr": 0.01, "weight_decay": 5e-4, "batch_size": 48},
}
RECIPES: dict[str, Mapping[str, Any]] = {
    "dpta": _DPTA,
    "simplecil": _DPTA,  # it trains only when given a first adapter, which makes it DPTA's ablation
    "plastic": _FIRST_TASK_ONLY,
    "ranpac": _FIRST_TASK_ONLY,
}
_SGD = {"optimizer": "sgd", "lr": 0.01, "weight_decay": 5e-4, "trial": False}
TUNING_RECIPES: dict[str, Mapping[str, Any]] = {
    "vpt": {**_SGD, "rank": 5},
    "ssf": _SGD,
}


def resolve_settings(options: Mapping[str, Any], preset: Mapping[str, Any] | None = None) -> TrainSettings:
    """Combine the defaults, the method's recipe, a preset, the tuning's recipe and `options`. The later ones win."""
    method, tuning = options.get("method", TrainSettings.method), options.get("tuning", TrainSettings.tuning)
    recipe = {"trial": "epochs" not in options, **RECIPES.get(method, {}), **(preset or {})}
    return TrainSettings(**{**recipe, **TUNING_RECIPES.get(tuning, {}), **options})
