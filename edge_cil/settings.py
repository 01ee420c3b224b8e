"""The settings of `eval`."""

import os
from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import AdaptMode, Settings, StreamSettings, setting

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class EvalSettings(Settings):
    corruption: str | None = setting(None, "NAME[:SEVERITY], such as gaussian_noise:3. Mix several with +.")
    order: Literal["shuffled", "sorted"] = setting(
        "shuffled", "The order of the images. sorted shows them class by class."
    )
    adapt: AdaptMode = setting("off", "Test-time adaptation.")
    realtime: bool = setting(False, "Play the images at --fps, and drop those that come while one is answered.")
    fps: float = setting(StreamSettings.fps, "The camera's rate for --realtime.", least=0.001, most=10_000)
    seed: int = setting(0, "Seeds the order and the corruption.", least=0, most=2**31)
