"""The settings of `eval` and `run`."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import AdaptMode, Settings, StreamSettings, setting


@dataclass(frozen=True)
class EvalSettings(Settings):
    corruption: str | None = setting(None, "NAME[:SEVERITY], such as gaussian_noise:3. Mix several with +.")
    order: Literal["shuffled", "sorted"] = setting("shuffled", "Sorted shows the images class by class.")
    adapt: AdaptMode = setting("off", "Test-time adaptation.")
    realtime: bool = setting(False, "Play the images at --fps, and drop those that come while one is answered.")
    fps: float = setting(StreamSettings.fps, "The camera's rate for --realtime.", least=0.001, most=10_000)
    seed: int = setting(0, "Seeds the order and the corruption.", least=0, most=2**31)


@dataclass(frozen=True)
class OutputSettings(Settings):
    jsonl: str | None = setting(None, "Write a JSON line for each frame to this file, or to - for standard output.")
    save_video: str | None = setting(None, "Write an annotated video to this file.")
    save_uncertain: str | None = setting(None, "Keep unknown and doubtful frames in this folder, for teaching.")
    uncertain_mb: float = setting(200.0, "The cap on that folder's size.", least=0)
    web: str | None = setting(None, "Serve the live page and the HTTP API, by default on 127.0.0.1:8080.")
    token: str | None = setting(None, "What --web asks of clients. Beyond loopback, one is made if none is given.")
    mqtt: str | None = setting(None, "Publish labels to mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/TOPIC].")
    mqtt_ca: str | None = setting(None, "Trust this certificate authority for mqtts://, instead of the system's.")
