"""`run`: a stream with its sinks, a status line, and a clean stop on a signal."""

import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from statistics import median
from threading import Event
from time import perf_counter, sleep

import click
from rich.live import Live
from rich.text import Text

from edge_cil.console import console
from edge_cil.settings import OutputSettings
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.stream.frames import Shot
from edge_cil_runtime.stream.loop import WATCH_INTERVAL, Stream
from edge_cil_runtime.stream.sinks import Background, JsonLines, Lines
from edge_cil_runtime.stream.uncertain import SaveUncertain
from edge_cil_runtime.stream.video import AnnotatedVideo

log = logging.getLogger("edge_cil")

STATUS_INTERVAL = 0.25  # seconds
RECENT = 1000  # frames behind the median latency


def describe(prediction: Prediction) -> str:
    if prediction.label is not None:
        return f"{prediction.label}\t{prediction.confidence:.0%}"
    return "unknown" + (f"\t(nearest: {prediction.top[0].label})" if prediction.top else "")


class Labels(Lines):
    """Each photo's label, or each change of a video's, on standard output."""

    def __init__(self, photos: bool) -> None:
        super().__init__("-")
        self._photos = photos
        self._label: object = object()
        self._print = click.echo if sys.stdout.isatty() else self.write  # the former goes above the status line

    def answer(self, shot: Shot, prediction: Prediction) -> None:
        if self._photos or prediction.label != self._label:
            self._print(f"{prediction.source if self._photos else f'{prediction.time:.2f} s'}\t{describe(prediction)}")
        self._label = prediction.label


def run_stream(stream: Stream, outputs: OutputSettings, on_serving: Callable[[str], object] | None = None) -> None:
    """`on_serving` is told the page's address."""
    backend = stream.model.warm_up(stream.parallel).backend
    latencies: deque[float] = deque(maxlen=RECENT)

    def summary() -> str:
        counts = stream.counts
        parts = [f"{counts['answered']} frames", f"{counts['answered'] / (perf_counter() - started):.1f} frames/s"]
        parts += [f"median {median(latencies):.1f} ms"] if latencies else []
        parts += [f"{counts[name]} {name}" for name in ("reused", "dropped") if counts[name]]
        return ", ".join(parts + ([f"{counts['missed']} missed the budget"] if stream.model.budget else []))

    with ExitStack() as stack:
        stack.enter_context(_on_signals(stream.stop))
        if outputs.web:
            link = stack.enter_context(_serving(outputs.web, stream.model, stream, outputs.token))
            if on_serving:
                on_serving(link)
        _attach_sinks(stream, outputs)
        log.info("running %s on %s %s", stream.source.name, backend.name, backend.precision)
        started = shown = perf_counter()
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()) as status:
            for prediction in stream:
                latencies.append(prediction.latency_ms)
                if console.is_terminal and perf_counter() - shown > STATUS_INTERVAL:
                    shown, answer = perf_counter(), describe(prediction).replace("\t", " ")
                    status.update(Text(f"{answer} | {summary()} | adaptation: {prediction.adaptation}"), refresh=True)
        log.info("%s", summary())


def serve_uploads(model: Model, address: str, token: str | None) -> None:
    stopped = Event()
    with _on_signals(stopped.set), _serving(address, model, None, token):
        while not stopped.is_set():  # a signal's handler could not set it while this thread held its lock
            sleep(WATCH_INTERVAL)
            with suppress(EdgeCilError):  # each request reports it
                model.refresh()


@contextmanager
def _serving(address: str, model: Model, stream: Stream | None, token: str | None) -> Iterator[str]:
    require("python_multipart", "serve")
    with closing(require("edge_cil_runtime.serve.server", "serve").WebServer(address, model, stream, token)) as server:
        log.info("the page is at %s", server.link)
        yield server.link


def _attach_sinks(stream: Stream, outputs: OutputSettings) -> None:
    """What may be refused comes before what overwrites a file."""
    files = [os.path.realpath(path) for path in (stream.source.name, outputs.jsonl, outputs.save_video) if path]
    for path in (outputs.jsonl, outputs.save_video):
        if path and files.count(os.path.realpath(path)) > 1:
            raise EdgeCilError(f"{path} is also the source or another output; writing to it would destroy that")
    if outputs.save_video:
        stream.sinks.append(Background(AnnotatedVideo(outputs.save_video, stream.source.fps), stream.live, backlog=8))
    if outputs.save_uncertain:
        stream.sinks.append(
            Background(SaveUncertain(outputs.save_uncertain, outputs.uncertain_mb), stream.live, backlog=8)
        )
    if outputs.mqtt:
        mqtt = require("edge_cil_runtime.serve.mqtt", "serve").Mqtt(outputs.mqtt, stream, outputs.mqtt_ca)
        stream.sinks.append(mqtt)
        log.info("publishing under %s", mqtt.topic)
    kind = stream.source.kind  # a camera's records cannot be made again, so a restart adds to them
    lines = JsonLines(outputs.jsonl, append=kind == "camera") if outputs.jsonl else Labels(photos=kind == "folder")
    stream.sinks.append(Background(lines, stream.live, backlog=2000))


@contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        stop()
        restore()  # a second signal ends the process at once

    before = [signal.signal(number, handle) for number in numbers]
    try:
        yield
    finally:
        restore()
