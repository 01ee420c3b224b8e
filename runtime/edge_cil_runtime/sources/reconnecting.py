"""What all cameras have in common: only the newest picture counts, and a lost camera is opened again."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from time import perf_counter

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.sources.background import BackgroundReader
from edge_cil_runtime.sources.clock import StallFilter
from edge_cil_runtime.sources.frames import Frame, Source

log = logging.getLogger("edge_cil")

DEFAULT_FPS = 30.0  # of a typical camera
OPEN_SECONDS = 15  # a network stream has no picture until its next key frame
SILENCE_SECONDS = 2.5  # a camera that is slower than 1 frame/s gets this many frame periods instead
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 1.0


@dataclass(frozen=True)
class Capture:
    """One picture from a camera."""

    picture: np.ndarray  # [height, width, 3] RGB
    captured: float  # see Frame.captured
    fps: float
    pixel_aspect: float = 1.0


# Opens the camera, and yields its pictures until it fails. None stands for a read that gave no picture.
Connect = Callable[[], Iterator[Capture | None]]


def camera_source(name: str, identity: str, connect: Connect, hint: str) -> Source:
    """Connect, and wait for the first picture. If there is none, the error ends with `hint`."""
    camera = _Camera(name, connect)
    if (first := camera.wait_for_first_picture()) is None:
        raise EdgeCilError(f"cannot open camera {name}: it gives no picture; {hint}")
    return Source(name, "camera", first.fps, camera.read, pixel_aspect=first.pixel_aspect, identity=identity)


def estimate_exposure(received: float, fps: float) -> float:
    """Allow one frame period to expose a picture, and another to read it out and deliver it."""
    return received - 2 / fps


class _Camera:
    """Reads from the moment it is opened, so that no old frames queue up in a driver or a socket."""

    def __init__(self, name: str, connect: Connect) -> None:
        self._name, self._connect = name, connect
        self._first_timeout, self._last_error = SILENCE_SECONDS, ""
        self._open()

    def wait_for_first_picture(self) -> Capture | None:
        if first := self._reader.take(timeout=OPEN_SECONDS):
            self._first_timeout = _silence_limit(first[1])
            return first[1]
        self._cancel()
        return None

    def read(self, stop: threading.Event) -> Iterator[Frame | Event]:
        started: float | None = None
        index, lost, retry, timeout = 0, False, FIRST_RETRY_SECONDS, self._first_timeout
        try:
            while True:
                previous, stalls = None, StallFilter()
                while numbered := self._take(stop, timeout):
                    number, capture = numbered
                    if stalls.is_held_back(capture.captured, perf_counter()):
                        continue
                    if lost:
                        lost, retry = False, FIRST_RETRY_SECONDS
                        yield Event("camera_back", f"camera {self._name} is back")
                    index += 0 if previous is None else number - previous - 1  # a gap counts as dropped frames
                    started = started or perf_counter()
                    yield Frame(self._name, index, perf_counter() - started, capture.picture, capture.captured)
                    index, previous, timeout = index + 1, number, _silence_limit(capture)
                self._cancel()
                if not lost and not stop.is_set():
                    lost = True
                    yield Event("camera_lost", f"camera {self._name} gives no picture; reconnecting")
                if stop.wait(retry):
                    return
                # A new connection gets as long as it takes. Giving up on blocked ones would pile up their threads.
                retry, timeout = min(2 * retry, LONGEST_RETRY_SECONDS), inf
                self._open()
        finally:
            self._reader.close()

    def _open(self) -> None:
        self._reader = BackgroundReader(_numbered(self._connect), lossless=False)
        self._cancel = weakref.finalize(self, self._reader.cancel)  # it also frees a camera that is never read

    def _take(self, stop: threading.Event, timeout: float) -> tuple[int, Capture] | None:
        try:
            # If the whole process was stopped, the first wait ends before the reader has had a chance to run.
            return self._reader.take(stop, 0.9 * timeout) or self._reader.take(stop, 0.1 * timeout)
        except EdgeCilError as error:
            if str(error) != self._last_error:  # each retry would repeat it
                self._last_error = str(error)
                log.warning("%s", error)
            return None


def _silence_limit(capture: Capture) -> float:
    return SILENCE_SECONDS * max(1, 1 / capture.fps)


def _numbered(connect: Connect) -> Iterator[tuple[int, Capture] | None]:
    """Number a connection's pictures. End it when it has been giving only empty reads for too long."""
    count, last_picture = 0, perf_counter()
    for capture in connect():
        if capture:
            count, last_picture = count + 1, perf_counter()
        elif perf_counter() - last_picture > OPEN_SECONDS:
            return
        yield (count, capture) if capture else None
