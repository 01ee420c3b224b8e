"""What a running stream is doing, kept by the frame loop for other threads to read."""

from collections import Counter, deque
from concurrent.futures import Future
from itertools import count
from time import perf_counter
from typing import Literal

from prometheus_client import Histogram

from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.stream.frames import Notice, Shot
from edge_cil_runtime.stream.loop import Stream
from edge_cil_runtime.stream.sinks import Sink
from edge_cil_runtime.stream.smoothing import with_verdict

STALLED_AFTER = 5.0  # seconds without an answer; for a slow source, three frames' time
KEPT_EVENTS = 1000
BUCKETS = (0.005, 0.01, 0.02, 0.033, 0.05, 0.1, 0.2, 0.5, 1)

Camera = Literal["starting", "live", "lost", "stalled"]


class Monitor(Sink):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream
        self.labels: Counter[str | None] = Counter()
        self.latency = Histogram("edge_cil_latency_seconds", "Of frames, reused aside.", buckets=BUCKETS, registry=None)
        self._shot: Shot | None = None
        self._answered_at, self._revision, self._lost = 0.0, 0, False
        self._numbers = count(1)
        self._events: deque[tuple[int, Prediction | Notice]] = deque(maxlen=KEPT_EVENTS)
        self._triggers: deque[tuple[float, Future[Prediction]]] = deque()

    @property
    def camera(self) -> Camera:
        if self._lost:
            return "lost"
        if self._shot is None:
            return "starting"
        silent = perf_counter() - self._answered_at
        return "stalled" if silent > max(STALLED_AFTER, 3 / self.stream.source.fps) else "live"

    @property
    def shot(self) -> Shot | None:
        """The newest, while there is a picture."""
        return self._shot if self.camera == "live" else None

    @property
    def last_event(self) -> int:
        return self._events[-1][0] if self._events else 0

    def events_after(self, number: int) -> list[tuple[int, Prediction | Notice]]:
        return [event for event in self._events.copy() if event[0] > number] if self.last_event > number else []

    def trigger(self) -> Future[Prediction]:
        """The answer to the first frame captured from now on, neither reused nor smoothed."""
        future: Future[Prediction] = Future()
        self._triggers.append((perf_counter(), future))
        self.stream.answer_afresh()
        return future

    def answer(self, shot: Shot, prediction: Prediction) -> None:
        self._answered_at, self._shot, self._lost = perf_counter(), shot, False
        self._events.append((next(self._numbers), prediction))
        if prediction.revision != self._revision:
            self._revision, kept = prediction.revision, {None, *self.stream.model.classifier.names}
            self.labels = Counter({label: frames for label, frames in self.labels.items() if label in kept})
        self.labels[prediction.label] += 1
        if shot.answer:
            self.latency.observe(shot.seconds)
            while self._triggers and self._triggers[0][0] <= shot.frame.captured:
                future = self._triggers.popleft()[1]
                if future.set_running_or_notify_cancel():
                    future.set_result(with_verdict(prediction, self.stream.model.describe(shot.answer, "", 0)))
        if self._triggers:
            self.stream.answer_afresh()

    def notice(self, notice: Notice) -> None:
        self._lost |= notice["event"] == "camera_lost"
        self._events.append((next(self._numbers), notice))
