"""What `run` shows on the terminal, and how a signal ends it."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from statistics import median
from time import perf_counter

from rich.live import Live
from rich.text import Text

from edge_cil.console import console
from edge_cil.signals import on_signals
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.running import outputs_attached
from edge_cil_runtime.settings import OutputSettings

log = logging.getLogger("edge_cil")

STATUS_INTERVAL = 0.25  # seconds
RECENT = 1000  # the number of frames behind the median latency


def run_stream(pipeline: Pipeline, outputs: OutputSettings, on_serving: Callable[[str], object] | None = None) -> None:
    """Run until the source ends or a signal comes. `on_serving` is called with the page's address."""
    encoder = pipeline.model.snapshot.encoder
    latencies: deque[float] = deque(maxlen=RECENT)

    def summary() -> str:
        counts = pipeline.counts
        parts = [f"{counts['answered']} frames", f"{counts['answered'] / (perf_counter() - started):.1f} frames/s"]
        parts += [f"median {median(latencies):.1f} ms"] if latencies else []
        parts += [f"{counts[name]} {name}" for name in ("reused", "dropped") if counts[name]]
        return ", ".join(parts + ([f"{counts['missed']} missed the budget"] if pipeline.model.budget else []))

    # Opening an output may block, as a pipe with no reader does, and `stop` would not interrupt that.
    with outputs_attached(pipeline.model, pipeline, outputs) as link, on_signals(pipeline.stop):
        if link and on_serving:
            on_serving(link)
        log.info("running %s on %s %s", pipeline.source.name, encoder.name, encoder.precision)
        started = shown = perf_counter()
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()) as status:
            for result in pipeline:
                latencies.append(result.latency_ms)
                if console.is_terminal and perf_counter() - shown > STATUS_INTERVAL:
                    shown, answer = perf_counter(), result.describe().replace("\t", " ")
                    status.update(Text(f"{answer} | {summary()} | adaptation: {result.adaptation}"), refresh=True)
        log.info("%s", summary())


def serve_uploads(model: Model, outputs: OutputSettings) -> None:
    """Serve with no camera, until a signal's handler raises an exception."""
    with outputs_attached(model, None, outputs):
        model.watch(threading.Event(), lambda event: log.warning("%s", event.message))
