"""What a pass costs on this machine right now, and so how many still fit."""

import math
import time
from collections import deque
from statistics import median

WINDOW = 64
SAFETY = 1.1


class PassCost:
    """First passes keep it current, so an estimate that once ruled out adapters comes down again."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=WINDOW)

    def record(self, seconds: float) -> None:
        self._seconds.append(seconds)

    @property
    def typical(self) -> float:
        return median(self._seconds)

    @property
    def cautious(self) -> float:
        """All but the slowest twentieth of recent passes took less."""
        recent = sorted(self._seconds)
        return SAFETY * recent[math.ceil(0.95 * len(recent)) - 1]

    def affordable(self, wanted: int, deadline: float | None) -> int:
        if deadline is None:
            return wanted
        return max(0, min(wanted, int((deadline - time.perf_counter()) / self.cautious)))
