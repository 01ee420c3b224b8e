"""Learn new classes without forgetting old ones, and answer a camera within a latency budget."""

import importlib
from typing import TYPE_CHECKING

from edge_cil.api import backbones, evaluate, export, load, rebuild, train
from edge_cil.sites import load_site
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.zones import Zone

if TYPE_CHECKING:
    from edge_cil.data.boxes import read_boxes
    from edge_cil_runtime.teach.boxed import BoxedPhoto

__all__ = [
    "BoxedPhoto",
    "EdgeCilError",
    "PlasticSettings",
    "Zone",
    "backbones",
    "evaluate",
    "export",
    "load",
    "load_site",
    "read_boxes",
    "rebuild",
    "train",
]


def __getattr__(name: str) -> object:
    """These names need numpy, which `--help` must not wait for."""
    if name in ("BoxedPhoto", "read_boxes"):
        return getattr(importlib.import_module("edge_cil.data.boxes"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
