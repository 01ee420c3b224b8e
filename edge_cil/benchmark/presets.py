"""Each paper's backbone, split and hyperparameters for each data set, and the figures that it reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Figures = Mapping[str, tuple[float, float]]  # average and final accuracy, by `METHOD` or `METHOD+TUNING`

NETWORK = {
    **{"backbone": "vit_base_patch16_224.augreg_in21k", "preprocessing": "papers"},
    **{"size": None, "depth": None, "patch_blocks": None},
}


@dataclass(frozen=True)
class Preset:
    method: str
    protocol: Mapping[str, Any]
    recipe: Mapping[str, Any]
    published: Figures
    images: tuple[int, int] | None  # of the paper's training and test sets
    plastic: Mapping[str, Any] = field(default_factory=dict)

    def training(self, method: str) -> Mapping[str, Any]:
        """Other methods get the paper's network, and keep their own recipes."""
        if method == "simplecil":  # given a first adapter, it is the paper's own ablation
            return {**NETWORK, **self.recipe, "first_adapter": False}
        return {**NETWORK, **self.recipe} if method == self.method else NETWORK


def _dpta(
    increment: int, images: tuple[int, int] | None, published: Figures, init: int = 0, shuffle: bool = True, **own: Any
) -> Preset:
    recipe = {
        **{"blocks": None, "rank": 64, "first_adapter": True, "epochs": 20, "min_crop": 0.05, "head": "linear"},
        **{"optimizer": "radam", "lr": 0.005, "batch_size": 32, "weight_decay": 5e-3},
        **{"centre_weight": 1e-4, "centre_lr": 1e-3, "flip": True, "trial": False},
    }
    return Preset("dpta", {"init": init, "increment": increment, "shuffle": shuffle}, recipe | own, published, images)


def _plastic(increment: int, images: tuple[int, int], published: Figures, shuffle: bool = True) -> Preset:
    recipe = {
        **{"blocks": None, "rank": 16, "first_adapter": True, "epochs": 20, "min_crop": 0.05, "head": "cosine"},
        **{"optimizer": "sgd", "lr": 0.01, "batch_size": 48, "weight_decay": 5e-4},
        **{"centre_weight": 0.0, "centre_lr": 0.0, "flip": True, "trial": False},
    }
    plastic = {"views": 8, "steps": 1, "batch": 16, "lr": 0.01, "kl_weight": 0.1, "momentum": 0.99, "reset": True}
    protocol = {"init": 0, "increment": increment, "shuffle": shuffle}
    return Preset("plastic", protocol, recipe, published, images, plastic)


CIFAR, CUB, VTAB = (50_000, 10_000), (9_430, 2_358), (1_796, 8_619)
IMAGENET_R, IMAGENET_A, OMNIBENCHMARK = (24_000, 6_000), (5_981, 1_519), (89_697, 5_985)

# The figures are those of DPTA's tables 2 and 5, and of PLASTIC's table 1, where SimpleCIL is called NCM.
PRESETS = {
    "dpta-cifar100": _dpta(
        10,
        CIFAR,
        {"dpta": (92.90, 88.60), "dpta+vpt": (91.88, 87.55), "dpta+ssf": (91.50, 86.34), "simplecil": (87.57, 81.26)},
        optimizer="sgd",
        lr=0.025,
        batch_size=48,
    ),
    "dpta-cub": _dpta(
        10, CUB, {}, optimizer="sgd", lr=0.008, weight_decay=5e-4, centre_weight=1e-3, first_adapter=False
    ),
    "dpta-cars": _dpta(10, None, {"dpta": (81.64, 71.02), "simplecil": (65.54, 54.78)}, init=16),
    "dpta-imagenet-r": _dpta(
        20,
        IMAGENET_R,
        {"dpta": (84.90, 78.20), "dpta+vpt": (82.06, 77.95), "dpta+ssf": (81.27, 77.57), "simplecil": (62.55, 54.52)},
    ),
    "dpta-imagenet-a": _dpta(20, IMAGENET_A, {"dpta": (69.56, 58.67), "simplecil": (59.77, 48.91)}),
    "dpta-vtab": _dpta(
        10,
        VTAB,
        {"dpta": (94.52, 94.09), "dpta+vpt": (94.81, 94.20), "dpta+ssf": (93.68, 92.86), "simplecil": (86.01, 84.43)},
        shuffle=False,
        rank=16,
        first_adapter=False,
        lr=0.03,
        batch_size=16,
        centre_weight=1e-3,
        centre_lr=1e-2,
    ),
    "plastic-cifar100": _plastic(
        5, CIFAR, {"plastic": (92.34, 88.58), "simplecil": (86.27, 81.27), "ranpac": (93.14, 89.05)}
    ),
    "plastic-cub": _plastic(
        10, CUB, {"plastic": (91.24, 86.95), "simplecil": (90.79, 86.77), "ranpac": (91.56, 85.91)}
    ),
    "plastic-imagenet-r": _plastic(
        5, IMAGENET_R, {"plastic": (76.88, 69.93), "simplecil": (61.63, 54.33), "ranpac": (77.60, 68.03)}
    ),
    "plastic-imagenet-a": _plastic(
        10, IMAGENET_A, {"plastic": (67.04, 57.41), "simplecil": (58.66, 48.52), "ranpac": (61.84, 46.02)}
    ),
    "plastic-omnibenchmark": _plastic(
        30, OMNIBENCHMARK, {"plastic": (81.13, 76.39), "simplecil": (80.63, 73.33), "ranpac": (80.27, 74.46)}
    ),
    "plastic-vtab": _plastic(
        10, VTAB, {"plastic": (91.57, 86.38), "simplecil": (85.99, 84.44), "ranpac": (91.75, 90.32)}, shuffle=False
    ),
}
