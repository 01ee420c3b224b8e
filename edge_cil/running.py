"""What `run` shows on the terminal, and how a signal ends it."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from time import perf_counter

from rich.live import Live
from rich.text import Text

from edge_cil.console import console
from edge_cil.signals import on_signals
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import Result
from edge_cil_runtime.running import outputs_attached, serving_uploads
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.site import Site
from edge_cil_runtime.site_file import SitePlan

log = logging.getLogger("edge_cil")

STATUS_INTERVAL = 0.25  # seconds
RECENT = 1000  # the number of frames behind the median latency


def run_stream(pipeline: Pipeline, outputs: OutputSettings, on_serving: Callable[[str], object] | None = None) -> None:
    """Run until the source ends or a signal comes. `on_serving` is called with the page's address."""
    # Opening an output may block, as a pipe with no reader does, and `stop` would not interrupt that.
    with outputs_attached({pipeline: outputs}, outputs) as link, on_signals(pipeline.stop):
        if link and on_serving:
            on_serving(link)
        _show(pipeline, [pipeline])


def run_site(plan: SitePlan) -> None:
    """Run until every source has ended or a signal comes."""
    with Site(plan, print_labels=True) as site, on_signals(site.stop):
        _show(site, list(site.cameras.values()))


def serve_uploads(model: Model, outputs: OutputSettings) -> None:
    """Serve with no camera, until a signal's handler raises an exception."""
    with serving_uploads(model, outputs):
        model.watch(threading.Event(), lambda event: log.warning("%s", event.message))


class _Progress:
    """One camera's line of the status."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._prefix = pipeline, f"{pipeline.name}: " if pipeline.is_named else ""
        self._latencies: deque[float] = deque(maxlen=RECENT)
        self._latest: dict[str | None, Result] = {}  # by zone
        self._started = self._answered = perf_counter()

    def add(self, result: Result) -> None:
        self._latencies.append(result.latency_ms)
        self._latest[result.zone], self._answered = result, perf_counter()

    def summary(self) -> str:
        counts, seconds = self._pipeline.counts, max(self._answered - self._started, 1e-6)
        parts = [f"{counts['answered']} frames", f"{counts['answered'] / seconds:.1f} frames/s"]
        parts += [f"median {median(self._latencies):.1f} ms"] if self._latencies else []
        parts += [f"{counts[name]} {name}" for name in ("reused", "dropped") if counts[name]]
        parts += [f"{counts['missed']} missed the budget"] if self._pipeline.model.budget else []
        return self._prefix + ", ".join(parts)

    def line(self) -> str:
        answers = [
            (f"{zone}: " if zone else "") + (one.totals.message if one.totals else one.describe().replace("\t", " "))
            for zone, one in self._latest.items()
            if any(stage.name == zone for stage in self._pipeline.zones)
        ]
        return " | ".join([*answers, self.summary(), f"adaptation: {self._pipeline.adaptation.state}"])


def _show(results: Iterable[Result], pipelines: Sequence[Pipeline]) -> None:
    for pipeline in pipelines:
        encoder = pipeline.model.snapshot.encoder
        log.info("running %s on %s %s", pipeline.name, encoder.name, encoder.precision)
    cameras: dict[str | None, _Progress] = {pipeline.name: _Progress(pipeline) for pipeline in pipelines}
    shown = perf_counter()
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()) as status:
        for result in results:
            cameras[result.camera].add(result)
            if console.is_terminal and perf_counter() - shown > STATUS_INTERVAL:
                shown = perf_counter()
                status.update(Text("\n".join(camera.line() for camera in cameras.values())), refresh=True)
    for camera in cameras.values():
        log.info("%s", camera.summary())
