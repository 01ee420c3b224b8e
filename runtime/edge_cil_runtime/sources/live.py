"""Frames as a camera gives them: on the clock, and only the newest one."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter

from edge_cil_runtime.events import Event
from edge_cil_runtime.sources.frames import Frame

POLL = 0.1  # seconds between checks of `stop`
RELEASE_WAIT = 1.0  # seconds for the reader to give the camera back


def paced(items: Iterator[Frame | Event], stop: threading.Event) -> Iterator[Frame | Event]:
    started = perf_counter()
    for item in items:
        if isinstance(item, Frame):
            if stop.wait(max(0, started + item.time - perf_counter())):
                return
            item = replace(item, captured=perf_counter())
        yield item


def newest(
    items: Iterator[Frame | Event], stop: threading.Event, get_ready: Callable[[], object] = lambda: None
) -> Iterator[Frame | Event]:
    """Read on a separate thread, where each new item replaces a frame that is still waiting.

    `get_ready` is called after an item has arrived and before it is taken, so a frame does not age during that call.
    """
    waiting: deque[Frame | Event | BaseException | None] = deque(maxlen=100)
    arrived = threading.Condition()

    def offer(item: Frame | Event | BaseException | None) -> None:
        with arrived:
            if isinstance(item, Frame | Event) and waiting and isinstance(waiting[-1], Frame):
                waiting.pop()
            waiting.append(item)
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
                if not arrived.wait_for(lambda: waiting, POLL):
                    continue
            get_ready()
            with arrived:
                item = waiting.popleft()
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        stop.set()
        reader.join(RELEASE_WAIT)
