"""The settings of training."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import Method, Settings, Tuning, setting

CLASSES_PER_TASK = 10


@dataclass(frozen=True)
class TrainSettings(Settings):
    tasks: int | None = setting(
        None, f"Tasks to split new classes into.  [default: {CLASSES_PER_TASK} classes each]", least=1
    )
    method: Method = setting("cascade", "How a new model answers.")
    backbone: str = setting("vit_small_patch16_224.augreg_in21k", "A new model's ViT: a timm name, or a folder.")
    rank: int = setting(16, "The width of a new model's adapters.", least=1)
    blocks: int | None = setting(None, "Adapt only this many last blocks.  [default: all]", least=1)
    tuning: Tuning = setting("adapter", "What a new model trains for each task.")
    preprocessing: Literal["whole", "papers"] = setting("whole", "The whole frame, or the papers' centre crop.")
    first_adapter: bool = setting(False, "A new model's first task also adapts its first pass.")
    epochs: int = setting(10, "Passes over a task's images; 0 trains no adapter.", least=0)
    batch_size: int = setting(16, "Images in a training step.", least=1)
    head: Literal["linear", "cosine"] = setting("linear", "The head that trains an adapter, and is then dropped.")
    optimizer: Literal["radam", "sgd"] = setting("radam", "The adapter's optimiser.")
    lr: float = setting(0.02, "Its learning rate, which decays along a cosine.", least=0)
    weight_decay: float = setting(5e-3, "Its weight decay.", least=0)
    centre_weight: float = setting(1e-3, "The weight of the centre loss.", least=0)
    centre_lr: float = setting(1e-2, "The learning rate of the class centres.", least=0)
    min_crop: float = setting(0.05, "The least share of an image that a random crop shows.", least=0.001, most=1)
    seed: int = setting(0, "Seeds the adapters and the augmentation.", least=0, most=2**31)


# Where a method's own recipe differs from the defaults above.
RECIPES: dict[str, dict[str, object]] = {
    "plastic": {"first_adapter": True, "head": "cosine", "optimizer": "sgd", "lr": 0.01, "centre_weight": 0.0},
}
