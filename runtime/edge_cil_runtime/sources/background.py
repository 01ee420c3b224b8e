"""Reading on a separate thread, because a call into FFmpeg, OpenCV or a camera's SDK cannot be interrupted."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from math import inf
from time import perf_counter
from typing import Generic, TypeVar

Item = TypeVar("Item")

POLL_SECONDS = 0.05
CLOSE_SECONDS = 0.5  # how long to wait for the thread to release its device


class BackgroundReader(Generic[Item]):
    """Iterates on its own thread. The items may include None, which only gives the thread a chance to stop.

    A `lossless` reader waits until each item has been taken. Any other reader keeps only the newest item.
    """

    def __init__(self, items: Iterable[Item | None], lossless: bool) -> None:
        self._finished = False  # the items have run out, or have raised an error
        self._waiting: deque[Item] = deque(maxlen=1)
        self._error: BaseException | None = None
        self._cancelled = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._read, args=(items, lossless), name="source", daemon=True)
        self._thread.start()

    def take(self, stop: threading.Event | None = None, timeout: float = inf) -> Item | None:
        """Return the next item, or None after the last one, the timeout or `stop`. Raise the iterator's error."""
        deadline = perf_counter() + timeout
        with self._changed:
            while not (stop and stop.is_set()):
                if self._waiting:
                    self._changed.notify_all()
                    return self._waiting.pop()
                if self._error:
                    raise self._error
                if self._finished or perf_counter() > deadline:
                    break
                self._changed.wait(POLL_SECONDS)
        return None

    def cancel(self) -> None:
        """Make the thread end as soon as its current call returns."""
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def close(self) -> None:
        self.cancel()
        self._thread.join(CLOSE_SECONDS)

    def _read(self, items: Iterable[Item | None], lossless: bool) -> None:
        try:
            for item in items:
                with self._changed:
                    if item is not None:
                        self._waiting.append(item)
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: self._cancelled or not (lossless and self._waiting))
                    if self._cancelled:
                        break
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:  # a user's generator may call sys.exit
            self._error = error
        with self._changed:
            self._finished = True
            self._changed.notify_all()


def read_in_background(items: Iterable[Item | None], stop: threading.Event, lossless: bool = True) -> Iterator[Item]:
    """Yield the items, and return soon after `stop` is set even if the iterator is blocked."""
    with closing(BackgroundReader(items, lossless)) as reader:
        while (item := reader.take(stop)) is not None:
            yield item


def call_in_background(function: Callable[[], Item], timeout: float = inf) -> Item:
    """Return the function's result, or raise TimeoutError. Signal handlers keep running meanwhile."""
    if (result := BackgroundReader((call() for call in [function]), lossless=False).take(timeout=timeout)) is None:
        raise TimeoutError
    return result
