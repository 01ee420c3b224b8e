"""Where adaptation's slow work runs: in line for a file, so that runs repeat, and on a thread beside a camera."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from edge_cil_runtime.inference import PassTimes

PAUSE = 0.1  # a camera pauses for this fraction of a pass after each frame, while a job of low priority runs


class JobRunner:
    """Runs one job at a time. `collect` hands its result over, on the pipeline's thread and between frames."""

    def __init__(self, background: bool, low_priority: bool = False) -> None:
        initializer = _lower_priority if low_priority else None
        self._pool = ThreadPoolExecutor(1, "adaptation", initializer) if background else None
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
            if then:
                then(future.result())

    def give_time(self, times: PassTimes) -> None:
        """Pause the calling camera, which would otherwise leave a job of low priority no time on the cores."""
        if self._job:
            wait([self._job[0]], PAUSE * times.typical)

    def abandon(self) -> None:
        """Let the running job end, and drop its result."""
        self._job = self._job and (self._job[0], None)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)


def _lower_priority() -> None:
    """Run this thread, and torch's threads under it, only on cores that nothing else wants."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes forbid it, and then the job only competes with the camera
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
