"""Frames as a camera gives them: on the clock, and without waiting for whoever answers them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf
from statistics import fmean
from time import perf_counter

from edge_cil_runtime.events import Event
from edge_cil_runtime.sources.frames import Frame

POLL = 0.1  # seconds between checks of `stop`
RELEASE_WAIT = 1.0  # seconds for the reader to give the camera back
LONGEST_GAP = 0.25  # seconds between the frames that are kept during a stall, on a machine that can answer so many
LONGEST_LAG = 5.0  # seconds for which a frame may be kept
MOST_BYTES = 64e6  # of the kept frames
HEADROOM = 1.25  # kept frames are at least this many mean answer times apart
TIMED_FRAMES = 50

Arrival = Frame | Event | BaseException | None  # None says that the source has ended


def paced(items: Iterator[Frame | Event], stop: threading.Event) -> Iterator[Frame | Event]:
    started = perf_counter()
    for item in items:
        if isinstance(item, Frame):
            if stop.wait(max(0, started + item.time - perf_counter())):
                return
            item = replace(item, captured=perf_counter())
        yield item


class Backlog:
    """What has arrived and is not taken yet. A new item replaces a frame that is still waiting.

    With `bridges_stalls`, that frame stays if a counter would otherwise lose track of things. The frames that stay are
    further apart than it takes on average to answer one, so the backlog empties again, even on a slow machine.
    """

    def __init__(self, bridges_stalls: Callable[[], bool]) -> None:
        self.items: deque[Arrival] = deque(maxlen=100)
        self._bridges_stalls = bridges_stalls
        self._last_kept = -inf  # the time of the newest frame that can no longer be replaced
        self._answer_times: deque[float] = deque(maxlen=TIMED_FRAMES)

    def add(self, item: Arrival) -> None:
        if isinstance(item, Frame | Event) and self.items and isinstance(last := self.items[-1], Frame):
            if self._is_needed(last, item):
                self._last_kept = last.time
            else:
                self.items.pop()
        self.items.append(item)
        frames = [one for one in self.items if isinstance(one, Frame)]
        while len(frames) > 1 and _are_too_many(frames):
            del self.items[next(place for place, one in enumerate(self.items) if one is frames[0])], frames[0]

    def take(self) -> Arrival:
        if isinstance(item := self.items.popleft(), Frame):
            self._last_kept = max(self._last_kept, item.time)
        return item

    def note_answer(self, seconds: float) -> None:
        self._answer_times.append(seconds)

    def _is_needed(self, frame: Frame, following: Frame | Event) -> bool:
        if not (self._answer_times and self._bridges_stalls()):
            return False
        if isinstance(following, Event):
            return True
        is_affordable = frame.time - self._last_kept >= HEADROOM * fmean(self._answer_times)
        return is_affordable and following.time - self._last_kept > LONGEST_GAP


def _are_too_many(frames: list[Frame]) -> bool:
    size = sum(getattr(one.picture, "nbytes", 0) for one in frames)
    return size > MOST_BYTES or frames[-1].time - frames[0].time > LONGEST_LAG


def newest(
    items: Iterator[Frame | Event],
    stop: threading.Event,
    get_ready: Callable[[], object] = lambda: None,
    bridges_stalls: Callable[[], bool] = lambda: False,
) -> Iterator[Frame | Event]:
    """Read on a separate thread, into a `Backlog`.

    `get_ready` is called after an item has arrived and before it is taken, so a frame does not age during that call.
    """
    backlog, arrived = Backlog(bridges_stalls), threading.Condition()

    def offer(item: Arrival) -> None:
        with arrived:
            backlog.add(item)
            arrived.notify()

    def read() -> None:
        try:
            for item in items:
                offer(item)
            offer(None)
        except BaseException as error:
            offer(error)

    reader = threading.Thread(target=read, name="reader", daemon=True)
    reader.start()
    try:
        while not stop.is_set():
            with arrived:
                if not arrived.wait_for(lambda: backlog.items, POLL):
                    continue
            started = perf_counter()
            get_ready()
            with arrived:
                item = backlog.take()
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            yield item
            with arrived:
                backlog.note_answer(perf_counter() - started)
    finally:
        stop.set()
        reader.join(RELEASE_WAIT)
