"""Test-time adaptation."""

from typing import TYPE_CHECKING

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.settings import AdaptMode, PlasticSettings

if TYPE_CHECKING:
    from edge_cil_runtime.loaded import Model


def create_adaptation(mode: AdaptMode, model: "Model", live: bool, plastic: PlasticSettings | None) -> Adaptation:
    return Adaptation()
