"""Test-time adaptation. It never changes the stored model."""

from typing import TYPE_CHECKING

from edge_cil_runtime.adapt.base import NO_TORCH, Adaptation
from edge_cil_runtime.adapt.continual import Continual
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.errors import require
from edge_cil_runtime.settings import AdaptMode, PlasticSettings

if TYPE_CHECKING:
    from edge_cil_runtime.loaded import Model


def create_adaptation(mode: AdaptMode, model: "Model", live: bool, plastic: PlasticSettings | None) -> Adaptation:
    if mode == "off":
        return Adaptation()
    if mode == "continual":
        return Continual(model, live)
    if not is_installed("torch"):
        unadapted = Adaptation()
        unadapted.notices.append({"event": "not_adapting", "message": NO_TORCH})
        return unadapted
    modes, settings = require(f"{__name__}.plastic", "train"), plastic or PlasticSettings()
    if live or model.budget is not None:
        return modes.DelayedPlastic(model, settings, background=live)
    return modes.InlinePlastic(model, settings)
