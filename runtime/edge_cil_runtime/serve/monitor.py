"""What the running pipelines are doing, kept for the web server's thread to read."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Literal, TypeVar

from fastapi import HTTPException
from prometheus_client import Histogram

from edge_cil_runtime.events import Event
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import Result
from edge_cil_runtime.serve.pace import Pace
from edge_cil_runtime.sinks.base import Sink

STALLED_AFTER = 5.0  # seconds without an answer
STALLED_FRAMES = 4  # frame periods, for a slow source: up to three pass before a trigger's frame arrives
KEPT_EVENTS = 1000  # for each zone, while a reader is behind
BUCKETS = (0.005, 0.01, 0.02, 0.033, 0.05, 0.1, 0.2, 0.5, 1)

CameraState = Literal["starting", "live", "lost", "stalled"]
Wanted = Callable[[Result | Event], bool]
Value = TypeVar("Value")


class EventFeed(Sink):
    """Passes the results and events of all cameras to its readers. It holds only what they have yet to take."""

    def __init__(self, zones: int) -> None:
        self._backlog = KEPT_EVENTS * max(1, zones)
        self._readers: dict[object, tuple[Wanted, deque[Result | Event]]] = {}

    @contextmanager
    def reading(self, wanted: Wanted) -> Iterator[deque[Result | Event]]:
        """Give a queue that fills with the wanted news within the block. When it is full, the oldest make way."""
        key, news = object(), deque[Result | Event](maxlen=self._backlog)
        self._readers[key] = wanted, news
        try:
            yield news
        finally:
            del self._readers[key]

    def on_result(self, result: Result) -> None:
        self._add(replace(result, image=None))

    def on_event(self, event: Event) -> None:
        self._add(event.without_picture())

    def _add(self, entry: Result | Event) -> None:
        for wanted, news in self._readers.copy().values():
            if wanted(entry):
                news.append(entry)


class Monitor(Sink):
    """One camera's state. What it keeps for each zone is found under the zone's name."""

    needs_pictures = True

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.labels: dict[str | None, Counter[str | None]] = defaultdict(Counter)
        self.pace = Pace()
        description = "The latency of frames that were not reused."
        self.latency = Histogram("edge_cil_latency_seconds", description, buckets=BUCKETS, registry=None)
        self._latest: dict[str | None, Result] = {}
        self._answered_at, self._lost = 0.0, False
        self._triggers: dict[str | None, deque[tuple[float, Future[Result]]]] = defaultdict(deque)

    @property
    def camera(self) -> CameraState:
        if self._lost:
            return "lost"
        if not self._latest:
            return "starting"
        return "stalled" if perf_counter() - self._answered_at > self.longest_wait else "live"

    @property
    def longest_wait(self) -> float:
        """The most seconds that a working camera needs to capture and answer a new frame."""
        return max(STALLED_AFTER, STALLED_FRAMES / self.pipeline.source.fps)

    def latest(self, zone: str | None) -> Result | None:
        """A zone's newest result, while the camera gives a picture."""
        return self._latest.get(zone) if self.camera == "live" else None

    def newest(self) -> list[Result]:
        """The newest result of every zone, while the camera gives a picture."""
        return list(self._latest.values()) if self.camera == "live" else []

    def require_latest(self) -> list[Result]:
        if results := self.newest():
            return results
        raise HTTPException(503, "the camera gives no picture")

    async def within_a_frame(self, future: Future[Value]) -> Value:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self.longest_wait)
        except asyncio.TimeoutError:
            raise HTTPException(503, "the camera gives no picture") from None

    def trigger(self, zone: str | None) -> Future[Result]:
        """Ask for the answer to the first frame that is captured from now on, neither reused nor smoothed."""
        future: Future[Result] = Future()
        self._triggers[zone].append((perf_counter(), future))
        self.pipeline.skip_reuse()
        return future

    def on_frame(self, results: Sequence[Result]) -> None:
        before, self._answered_at = self._latest, perf_counter()
        self._latest, self._lost = {result.zone: result for result in results}, False
        for result in results:
            labels, triggers = self.labels[result.zone], self._triggers[result.zone]
            if result.zone in before and before[result.zone].revision != result.revision:
                kept = {None, *result.answer.names}
                labels = self.labels[result.zone] = Counter({one: n for one, n in labels.items() if one in kept})
            if result.top or not result.totals:  # an empty belt is not an unknown thing
                labels[result.label] += 1
            while triggers and _is_fresh(result) and triggers[0][0] <= result.captured:
                future = triggers.popleft()[1]
                if future.set_running_or_notify_cancel():
                    future.set_result(result.saying(result.answer))
        if latencies := [result.latency_ms for result in results if _is_fresh(result)]:
            self.latency.observe(max(latencies) / 1000)
        worked = (result.latency_ms for result in results if result.passes or result.missed)
        self.pace.add(max(worked, default=None), self.pipeline.counts["dropped"])
        if any(self._triggers[result.zone] for result in results):
            self.pipeline.skip_reuse()

    def on_event(self, event: Event) -> None:
        if event.kind == "camera_lost":
            self._lost = True
            self.pace.restart()


def _is_fresh(result: Result) -> bool:
    """Objects are followed in every frame, also in one that needs no pass."""
    return bool(result.passes or result.totals)
