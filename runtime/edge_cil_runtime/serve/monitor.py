"""What a running pipeline is doing, kept for the web server's thread to read."""

import threading
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import replace
from time import perf_counter
from typing import Literal

from prometheus_client import Histogram

from edge_cil_runtime.events import Event
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink

STALLED_AFTER = 5.0  # seconds without an answer
STALLED_FRAMES = 4  # frame periods, for a slow source: up to three pass before a trigger's frame arrives
KEPT_EVENTS = 1000
BUCKETS = (0.005, 0.01, 0.02, 0.033, 0.05, 0.1, 0.2, 0.5, 1)

CameraState = Literal["starting", "live", "lost", "stalled"]


class Monitor(Sink):
    needs_pictures = True

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.labels: Counter[str | None] = Counter()
        description = "The latency of frames that were not reused."
        self.latency = Histogram("edge_cil_latency_seconds", description, buckets=BUCKETS, registry=None)
        self.last_event = 0  # results and events are numbered together, from 1
        self._latest: Result | None = None
        self._answered_at, self._lost = 0.0, False
        self._events: deque[tuple[int, Result | Event]] = deque(maxlen=KEPT_EVENTS)
        self._events_lock = threading.Lock()
        self._triggers: deque[tuple[float, Future[Result]]] = deque()

    @property
    def camera(self) -> CameraState:
        if self._lost:
            return "lost"
        if self._latest is None:
            return "starting"
        return "stalled" if perf_counter() - self._answered_at > self.longest_wait else "live"

    @property
    def longest_wait(self) -> float:
        """The seconds within which a working camera exposes a new frame, and it is answered."""
        return max(STALLED_AFTER, STALLED_FRAMES / self.pipeline.source.fps)

    @property
    def latest(self) -> Result | None:
        """The newest result, while the camera gives a picture."""
        return self._latest if self.camera == "live" else None

    def events_after(self, number: int) -> list[tuple[int, Result | Event]]:
        return [event for event in self._events.copy() if event[0] > number] if self.last_event > number else []

    def trigger(self) -> Future[Result]:
        """Ask for the answer to the first frame that is captured from now on, neither reused nor smoothed."""
        future: Future[Result] = Future()
        self._triggers.append((perf_counter(), future))
        self.pipeline.skip_reuse()
        return future

    def on_result(self, result: Result) -> None:
        if self._latest and self._latest.revision != result.revision:
            kept = {None, *result.answer.names}
            self.labels = Counter({label: frames for label, frames in self.labels.items() if label in kept})
        self._answered_at, self._latest, self._lost = perf_counter(), result, False
        self._record(replace(result, image=None))
        self.labels[result.label] += 1
        if result.passes:
            self.latency.observe(result.latency_ms / 1000)
            while self._triggers and self._triggers[0][0] <= result.captured:
                future = self._triggers.popleft()[1]
                if future.set_running_or_notify_cancel():
                    future.set_result(result.saying(result.answer))
        if self._triggers:
            self.pipeline.skip_reuse()

    def on_event(self, event: Event) -> None:
        if event.kind == "camera_lost":
            self._lost = True
        self._record(event)

    def _record(self, item: Result | Event) -> None:
        with self._events_lock:
            self._events.append((self.last_event + 1, item))
            self.last_event += 1
