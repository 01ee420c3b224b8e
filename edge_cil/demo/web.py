"""The demo's belt on the live page, with parts that are left for the visitor to teach."""

import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import click

import edge_cil
from edge_cil.demo.belt import FPS, endless_belt
from edge_cil.demo.story import MARKER, build_model, fitting_budget
from edge_cil.running import run_stream
from edge_cil_runtime.events import Event
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.live import paced

NAME = "synthetic belt"
ROUND = ("gear", "key", "fuse", "knob", "bolt", "key", "bracket", "knob", "spring")


def serve_belt(out: Path, backbone: str, outputs: OutputSettings) -> None:
    """A model that an earlier demo finished is used again, with all that was taught to it."""
    model = out / "model"
    if not ((out / MARKER).exists() and any(Store(model).exports.glob("*.json"))):
        build_model(out, backbone)
    click.echo(
        "The belt is synthetic. Its green key and purple knob were left out of training: teach them on the page."
    )
    with edge_cil.load(model, budget_ms=max(fitting_budget(model), 1000 // FPS)) as loaded:
        stream = loaded.stream(Source(NAME, "camera", FPS, _frames))
        run_stream(stream, outputs, on_serving=click.launch if sys.stdout.isatty() else None)


def _frames(stop: threading.Event) -> Iterator[Frame | Event]:
    return paced((Frame(NAME, n, n / FPS, picture) for n, picture in enumerate(endless_belt(ROUND))), stop)
