"""`run`: a stream with its sinks, a status line, and a clean stop on a signal."""

import logging
import os
import signal
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter

import click
from rich.live import Live
from rich.text import Text

from edge_cil.console import console
from edge_cil.settings import OutputSettings
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.stream.loop import Stream
from edge_cil_runtime.stream.sinks import Background, JsonLines
from edge_cil_runtime.stream.uncertain import SaveUncertain
from edge_cil_runtime.stream.video import AnnotatedVideo

log = logging.getLogger("edge_cil")

STATUS_INTERVAL = 0.25  # seconds
RECENT = 1000  # frames behind the median latency


def describe(prediction: Prediction) -> str:
    if prediction.label is not None:
        return f"{prediction.label}\t{prediction.confidence:.0%}"
    return "unknown" + (f"\t(nearest: {prediction.top[0].label})" if prediction.top else "")


def run_stream(stream: Stream, outputs: OutputSettings) -> None:
    """With no other output, prints each photo's label, or each change of a video's."""
    backend = stream.model.warm_up(stream.parallel).backend
    _attach_sinks(stream, outputs)
    log.info("running %s on %s %s", stream.source.name, backend.name, backend.precision)
    latencies: deque[float] = deque(maxlen=RECENT)
    started = shown = perf_counter()
    label: object = object()

    def summary() -> str:
        counts = stream.counts
        parts = [f"{counts['answered']} frames", f"{counts['answered'] / (perf_counter() - started):.1f} frames/s"]
        parts += [f"median {median(latencies):.1f} ms"] if latencies else []
        parts += [f"{counts[name]} {name}" for name in ("reused", "dropped") if counts[name]]
        return ", ".join(parts + ([f"{counts['missed']} missed the budget"] if stream.model.budget else []))

    with _stopping_on_signals(stream), Live(console=console, auto_refresh=False, transient=True) as status:
        for prediction in stream:
            latencies.append(prediction.latency_ms)
            if not outputs.jsonl and (stream.source.kind == "folder" or prediction.label != label):
                where = prediction.source if stream.source.kind == "folder" else f"{prediction.time:.2f} s"
                click.echo(f"{where}\t{describe(prediction)}")
            label = prediction.label
            if console.is_terminal and perf_counter() - shown > STATUS_INTERVAL:
                shown, answer = perf_counter(), describe(prediction).replace("\t", " ")
                status.update(Text(f"{answer} | {summary()} | adaptation: {prediction.adaptation}"), refresh=True)
    log.info("%s", summary())


def _attach_sinks(stream: Stream, outputs: OutputSettings) -> None:
    for path in (outputs.jsonl, outputs.save_video):
        if path and os.path.realpath(path) == os.path.realpath(stream.source.name):
            raise EdgeCilError(f"{path} is the source; writing to it would destroy it")
    if outputs.save_video:
        stream.sinks.append(Background(AnnotatedVideo(outputs.save_video, stream.source.fps), stream.live, backlog=8))
    if outputs.save_uncertain:
        stream.sinks.append(
            Background(SaveUncertain(outputs.save_uncertain, outputs.uncertain_mb), stream.live, backlog=8)
        )
    if outputs.jsonl:
        stream.sinks.append(Background(JsonLines(outputs.jsonl), stream.live, backlog=2000, pictures=False))


@contextmanager
def _stopping_on_signals(stream: Stream) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)

    def stop(*_: object) -> None:
        stream.stop()
        restore()  # a second signal ends the process at once

    before = [signal.signal(number, stop) for number in numbers]
    try:
        yield
    finally:
        restore()
