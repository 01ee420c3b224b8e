"""Where adaptation's slow work runs: in line for a file, and in spare time beside a live stream."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

NICENESS = 15


class Worker:
    """One job at a time. Its result is applied by `collect`, on the loop's thread, between frames."""

    def __init__(self, background: bool) -> None:
        self._pool = ThreadPoolExecutor(1, "side-path", _step_aside) if background else None
        self._job: tuple[Future[Any], Callable[[Any], None] | None] | None = None

    @property
    def busy(self) -> bool:
        return self._job is not None

    def start(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        if self._pool:
            self._job = self._pool.submit(work), then
        else:
            then(work())

    def collect(self) -> None:
        if self._job and self._job[0].done():
            (future, then), self._job = self._job, None
            result = future.result()
            if then:
                then(result)

    def abandon(self) -> None:
        """Let the running job end, and drop its result."""
        self._job = self._job and (self._job[0], None)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)


def _step_aside() -> None:
    if sys.platform == "linux":  # where a priority belongs to a thread, and passes to torch's threads under it
        thread = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread, max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
