"""Learn new classes without forgetting old ones, and answer a camera within a latency budget."""

from edge_cil.api import backbones, evaluate, export, load, rebuild, train
from edge_cil.sites import load_site
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.zones import Zone

__all__ = [
    "EdgeCilError",
    "PlasticSettings",
    "Zone",
    "backbones",
    "evaluate",
    "export",
    "load",
    "load_site",
    "rebuild",
    "train",
]
