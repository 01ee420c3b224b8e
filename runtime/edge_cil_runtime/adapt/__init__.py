"""Test-time adaptation. It never changes the stored model."""

from edge_cil_runtime.adapt.base import NO_TORCH, Adaptation, Context
from edge_cil_runtime.adapt.continual import Continual
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.errors import require
from edge_cil_runtime.events import Event
from edge_cil_runtime.settings import AdaptMode, PlasticSettings
from edge_cil_runtime.snapshot import Snapshot


def create_adaptation(mode: AdaptMode, context: Context, snapshot: Snapshot, plastic: PlasticSettings) -> Adaptation:
    if mode == "off":
        return Adaptation(context)
    if mode == "continual":
        return Continual(context, snapshot)
    if not is_installed("torch"):
        context.emit(Event("not_adapting", NO_TORCH))
        return Adaptation(context)
    modes = require(f"{__name__}.plastic", "train")
    kind = modes.DelayedPlastic if context.live or context.budget is not None else modes.InlinePlastic
    return kind(context, snapshot, plastic)
