"""Whether the machine had CPU time for a process, which tells `soak` a starved site from a faulty one."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil

from measuring import clocks

INTERVAL = 0.2  # seconds
ENOUGH = 0.8  # cores; a site that stalls although it could have had this many is at fault


class Cores(NamedTuple):
    used: float  # by the process
    idle: float

    @property
    def starved(self) -> bool:
        return self.used + self.idle < ENOUGH

    def __str__(self) -> str:
        return f"the site used {self.used:.2f} cores and {self.idle:.2f} were idle"


class LoadLog:
    """`pid` gives the process's present id, which changes with each restart."""

    def __init__(self, pid: Callable[[], int]) -> None:
        self._samples: list[tuple[float, float, float]] = []  # the time, and the CPU seconds used and idle until then
        threading.Thread(target=self._sample, args=[pid], daemon=True).start()

    def between(self, start: float, end: float) -> Cores:
        times, *totals = np.array(self._samples).T
        return Cores(*(float(np.diff(np.interp([start, end], times, one))[0]) / (end - start) for one in totals))

    def _sample(self, pid: Callable[[], int]) -> None:
        used: dict[int, float] = {}
        while True:
            with suppress(OSError):  # the process has ended
                current = pid()
                used[current] = clocks(current).cpu
            machine = psutil.cpu_times()
            self._samples.append((time.time(), sum(used.values()), machine.idle + machine.iowait))
            time.sleep(INTERVAL)
