"""The queue through which every thread reaches an encoder."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median
from time import perf_counter

import numpy as np

from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.errors import EdgeCilError

ADAPTATION_SHARE = 0.25  # of the engine's time, while a camera wants all of it
ROUNDS = 2  # of `max_batch` passes in one call, because cores stand idle at the end of each call
TIMED_PASSES = 64  # the number of recent passes from which the next one's time is estimated
SAFETY_FACTOR = 1.1


class ModelClosed(EdgeCilError):
    def __init__(self) -> None:
        super().__init__("the model was closed while it was answering")


class Priority(Enum):
    CAMERA = auto()
    REQUEST = auto()
    ADAPTATION = auto()


@dataclass(frozen=True)
class Job:
    """One pass of a picture through the network, with these LayerNorm values and this adapter."""

    pixels: np.ndarray
    norms: np.ndarray
    adapter: np.ndarray | None
    outputs: tuple[str, ...] = ("embedding",)


@dataclass(frozen=True)
class Encoded:
    features: dict[str, np.ndarray]  # by the output's name
    started: float  # the same for passes that ran side by side
    seconds: float  # how long it ran, without the wait in the queue


class PassTimes:
    """How long a single pass takes on this machine at present."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=TIMED_PASSES)

    def record(self, seconds: float) -> None:
        self._seconds.append(seconds)

    @property
    def typical(self) -> float:
        return median(self._seconds)

    def affordable(self, wanted: int, deadline: float | None) -> int:
        """Return how many of the wanted passes end before the deadline, even if they are among the slowest 5%."""
        if deadline is None:
            return wanted
        recent = sorted(self._seconds)
        slow = SAFETY_FACTOR * recent[math.ceil(0.95 * len(recent)) - 1]
        return max(0, min(wanted, int((deadline - perf_counter()) / slow)))


class InferenceQueue:
    """Runs an encoder on one thread, in batches of whatever is waiting.

    Cameras go first, then requests, then adaptation. So that a camera that never pauses starves neither of the others,
    one of their passes may run after each of its frames.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.times = encoder, PassTimes()
        self._thread = ThreadPoolExecutor(1, "inference")
        self._last_drain: Future[None] | None = None
        self._changed = threading.Condition()
        self._waiting: dict[Priority, deque[tuple[Job, Future[Encoded]]]] = {one: deque() for one in Priority}
        self._running: Priority | None = None
        self._reservations = self._awaited_reservations = 0
        self._camera_went_last = False
        self._adaptation_due = 0.0

    def encode(self, passes: Sequence[Job], priority: Priority) -> list[Encoded]:
        """Run the passes, and wait for their results."""
        futures: list[Future[Encoded]] = [Future() for _ in passes]
        with self._changed:
            try:
                # One that has not begun will see these passes. More would pile up while the engine never rests.
                if not self._last_drain or self._last_drain.running() or self._last_drain.done():
                    self._last_drain = self._thread.submit(self._drain)
            except RuntimeError as error:
                raise ModelClosed from error
            self._waiting[priority].extend(zip(passes, futures, strict=True))
            self._changed.notify_all()
        return [future.result() for future in futures]

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Wait until the engine is free, and keep it for cameras' passes alone.

        A camera takes its newest frame only then, so that other work lowers its frame rate but adds no latency.
        """

        def is_free() -> bool:
            others_turn = self._camera_went_last and self._other_work()
            return self._running in (None, Priority.CAMERA) and not others_turn

        with self._changed:
            self._awaited_reservations += 1
            try:
                self._changed.wait_for(is_free)
            finally:
                self._awaited_reservations -= 1
                self._changed.notify_all()
            self._reservations += 1
            self._camera_went_last = True
        try:
            yield
        finally:
            with self._changed:
                self._reservations -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Finish the waiting passes, and refuse new ones."""
        self._thread.shutdown()

    def _camera_waits(self) -> bool:
        return bool(self._waiting[Priority.CAMERA] or self._awaited_reservations)

    def _other_work(self) -> Priority | None:
        if self._waiting[Priority.REQUEST]:
            return Priority.REQUEST
        due = perf_counter() >= self._adaptation_due
        return Priority.ADAPTATION if self._waiting[Priority.ADAPTATION] and due else None

    def _choose(self) -> Priority | None:
        other = self._other_work()
        if other and not self._reservations and (self._camera_went_last or not self._camera_waits()):
            return other
        return Priority.CAMERA if self._waiting[Priority.CAMERA] else None

    def _drain(self) -> None:
        while batch := self._next_batch():
            passes, futures = zip(*batch, strict=True)
            started = perf_counter()
            try:
                self._run(passes, futures)
            except Exception as error:  # it is raised on the threads that wait for these passes
                for future in futures:
                    future.set_exception(error)
            with self._changed:
                if self._running is Priority.ADAPTATION and self._camera_waits():
                    self._adaptation_due = started + (perf_counter() - started) / ADAPTATION_SHARE
                self._running = None
                self._changed.notify_all()

    def _next_batch(self) -> list[tuple[Job, Future[Encoded]]]:
        """Wait for passes that may run. The batch is empty when none are left."""
        with self._changed:
            while (priority := self._choose()) is None:
                if not any(self._waiting.values()):
                    return []
                until_due = self._adaptation_due - perf_counter()
                self._changed.wait(max(until_due, 0.005))
            # A full batch takes longer than a single pass, which a camera would have to wait for.
            beside_camera = priority is not Priority.CAMERA and self._camera_went_last
            size = 1 if beside_camera or priority is Priority.ADAPTATION else ROUNDS * self.encoder.max_batch
            self._running, self._camera_went_last = priority, priority is Priority.CAMERA
            waiting = self._waiting[priority]
            batch = [waiting.popleft()]
            while waiting and len(batch) < size and _can_share_a_batch(batch[0][0], waiting[0][0]):
                batch.append(waiting.popleft())
            return batch

    def _run(self, passes: Sequence[Job], futures: Sequence[Future[Encoded]]) -> None:
        encoder, first, started = self.encoder, passes[0], perf_counter()
        pictures, adapters = [one.pixels for one in passes], [one.adapter for one in passes]
        outputs = encoder.encode(pictures, first.norms, adapters, first.outputs)
        seconds = (perf_counter() - started) / math.ceil(len(passes) / encoder.max_batch)
        if len(passes) == 1:
            self.times.record(seconds)
        for row, future in enumerate(futures):
            features = {name: values[row] for name, values in outputs.items()}
            if all(np.isfinite(values).all() for values in features.values()):
                future.set_result(Encoded(features, started + row // encoder.max_batch * seconds, seconds))
            else:
                cause = f"the {encoder.name} {encoder.precision} engine overflowed"
                future.set_exception(EdgeCilError(f"{cause}; run: edge-cil export MODEL --precision fp32"))


def _can_share_a_batch(one: Job, other: Job) -> bool:
    return one.norms is other.norms and one.outputs == other.outputs
