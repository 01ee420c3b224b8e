"""Test-time adaptation. It never changes the stored model."""

from edge_cil_runtime.adapt.base import Adaptation, Context, obstacle_to_steps
from edge_cil_runtime.adapt.continual import Continual
from edge_cil_runtime.errors import require
from edge_cil_runtime.events import Event
from edge_cil_runtime.settings import AdaptMode, PlasticSettings
from edge_cil_runtime.snapshot import Snapshot


def create_adaptation(mode: AdaptMode, context: Context, snapshot: Snapshot, plastic: PlasticSettings) -> Adaptation:
    if mode == "off":
        return Adaptation(context)
    if mode == "continual":
        return Continual(context, snapshot)
    if obstacle := obstacle_to_steps(snapshot.manifest.network.backbone):
        context.emit(Event("not_adapting", obstacle))
        return Adaptation(context)
    modes = require(f"{__name__}.plastic", "train")
    kind = modes.DelayedPlastic if context.live or context.budget is not None else modes.InlinePlastic
    return kind(context, snapshot, plastic)
