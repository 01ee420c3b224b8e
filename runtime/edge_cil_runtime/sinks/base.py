"""What a pipeline asks of an output, and a wrapper that keeps a slow one from holding up frames."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.results import Result

log = logging.getLogger("edge_cil")

CLOSE_WAIT = 5.0  # seconds for which a stalled sink may hold up the end of a live run
RECOVERED = 60.0  # seconds without a failure, after which a new one is reported again


class Sink:
    """Its methods must return quickly. Wrap a slow sink in `Background`."""

    needs_pictures = False  # if no sink does, a frame's picture is freed as soon as it has been shrunk
    needs_crops = False  # whether it uses an item's picture

    def on_frame(self, results: Sequence[Result]) -> None:
        """This is called on the pipeline's thread, with a result for each zone."""
        for result in results:
            self.on_result(result)

    def on_result(self, result: Result) -> None:
        pass

    def on_event(self, event: Event) -> None:
        """This is called on any thread."""

    def close(self) -> None:
        pass


class Shared(Sink):
    """One pipeline's use of a sink that others may use too, and that its owner closes."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.needs_pictures = sink, sink.needs_pictures

    def on_frame(self, results: Sequence[Result]) -> None:
        self._sink.on_frame(results)

    def on_event(self, event: Event) -> None:
        self._sink.on_event(event)


class Background(Sink):
    """Runs a sink on a thread of its own.

    Behind a live source, it drops results beyond its backlog and keeps going after an error. Events cannot be made
    again, so those that failed are offered again. Behind a file, it makes the pipeline wait, and stops it at the first
    error.
    """

    def __init__(self, sink: Sink, live: bool, backlog: int, emit: Emit = lambda _: None) -> None:
        self._sink, self._live, self._backlog, self._emit = sink, live, backlog, emit
        self.needs_pictures, self.needs_crops = sink.needs_pictures, sink.needs_crops
        self._items: SimpleQueue[Sequence[Result] | Event | None] = SimpleQueue()
        self._room = threading.Semaphore(backlog)
        self._error: Exception | None = None
        self._failed_events: deque[Event] = deque(maxlen=backlog if live else 0)
        self._last_failure, self._dropping = -inf, False
        self._thread = threading.Thread(target=self._drain, name=type(sink).__name__, daemon=True)
        self._thread.start()

    def on_frame(self, results: Sequence[Result]) -> None:
        if self._error and (not self._live or isinstance(self._error, BrokenPipeError)):
            raise self._error
        if self._room.acquire(blocking=not self._live):
            self._items.put(results if self.needs_pictures else [replace(one, image=None) for one in results])
        elif not self._dropping:
            self._dropping = True
            self._emit(Event("sink_behind", f"{self._thread.name} is behind, and drops frames"))

    def on_event(self, event: Event) -> None:
        # An event never waits for room, because this sink's own thread may be the one that sends it.
        if not self._live or self._items.qsize() < 2 * self._backlog:
            self._items.put(event if self.needs_crops else event.without_picture())

    def close(self) -> None:
        self._items.put(None)
        self._thread.join(CLOSE_WAIT if self._live else None)
        if self._error:
            raise self._error

    def _drain(self) -> None:
        while item := self._items.get():
            self._offer_again()
            if not isinstance(item, Event):
                self._succeeds(self._sink.on_frame, item)
                self._room.release()
            elif not self._succeeds(self._sink.on_event, item):
                self._failed_events.append(item)
        self._offer_again()
        self._succeeds(self._sink.close)

    def _offer_again(self) -> None:
        while self._failed_events and self._succeeds(self._sink.on_event, self._failed_events[0]):
            self._failed_events.popleft()

    def _succeeds(self, call: Callable[..., None], *arguments: Any) -> bool:
        try:
            call(*arguments)
        except Exception as error:  # the pipeline's thread raises it, at the latest when it closes this sink
            before, self._last_failure, self._error = self._last_failure, monotonic(), error
            if self._live and self._last_failure - before > RECOVERED:
                self._emit(Event("sink_failed", str(error)))
            return False
        return True


@contextmanager
def closed_after(sink: Sink) -> Iterator[None]:
    """Close the sink. If the block has failed, the sink's own error is only logged, so that it hides no cause."""
    cause = None
    try:
        yield
    except Exception as error:
        cause = error
        raise
    finally:
        try:
            sink.close()
        except EdgeCilError as error:
            if cause is None:
                raise
            if error is not cause:
                log.warning("%s", error)
