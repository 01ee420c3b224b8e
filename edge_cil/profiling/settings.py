"""The settings of a profile."""

from dataclasses import dataclass

from edge_cil_runtime.settings import BackendName, ItemMode, LoadSettings, Settings, setting
from edge_cil_runtime.zones import MAX_ZONES


@dataclass(frozen=True)
class ProfileSettings(Settings):
    backend: BackendName = setting("auto", "The engine to time. auto compares all that run here.")
    top_k: int = setting(LoadSettings.top_k, "Time up to this many adapter passes.", least=1, most=32)
    budget_ms: float | None = setting(
        None, "Report what fits this budget.  [default: one frame's period]", least=0.001, most=1e6
    )
    fps: float | None = setting(None, "The camera's rate.  [default: the source's, or 30]", least=1, most=1000)
    seconds: float = setting(3.0, "How long each backend answers frames, at each pace.", least=0.01, most=3600)
    zones: int = setting(4, "Also time a frame that is cut into this many zones.", least=1, most=MAX_ZONES)
    items: ItemMode = setting("many", "The way of counting items to time.")
    adaptation: bool = setting(True, "Time an adaptation step, where torch is installed.")
