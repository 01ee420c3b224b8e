"""How fast a camera's recent frames were answered."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

RECENT_FRAMES = 150
PLOTTED = 60
COVERAGE = 0.95  # the fraction of frames that a suggested budget would have met
MARGIN = 1.1


class _Frame(NamedTuple):
    answered_at: float
    dropped_so_far: int


class Pace:
    def __init__(self) -> None:
        self._frames: deque[_Frame] = deque(maxlen=RECENT_FRAMES)
        self._latencies: deque[float] = deque(maxlen=RECENT_FRAMES)

    def add(self, latency_ms: float | None, dropped_so_far: int) -> None:
        """A reused frame has no latency. Counting it would hide how many real answers are late."""
        self._frames.append(_Frame(perf_counter(), dropped_so_far))
        if latency_ms is not None:
            self._latencies.append(latency_ms)

    def restart(self) -> None:
        self._frames.clear()

    def describe(self, budget_ms: float | None) -> dict[str, Any] | None:
        frames, latencies = list(self._frames.copy()), list(self._latencies.copy())
        if len(frames) < 2:
            return None
        answered, dropped = len(frames) - 1, frames[-1].dropped_so_far - frames[0].dropped_so_far
        late = sum(one > budget_ms for one in latencies) / len(latencies) if budget_ms and latencies else 0
        return {
            "fps": round(answered / max(frames[-1].answered_at - frames[0].answered_at, 1e-6), 1),
            "dropped": round(dropped / (answered + dropped), 3),
            "latencies_ms": [round(one, 1) for one in latencies[-PLOTTED:]],
            "median_ms": round(median(latencies), 1) if latencies else None,
            "budget_ms": budget_ms,
            "late": round(late, 3),
            "suggested_budget_ms": _budget_for(latencies) if late > 1 - COVERAGE else None,
        }


def _budget_for(latencies: Sequence[float]) -> int:
    return math.ceil(MARGIN * sorted(latencies)[math.ceil(COVERAGE * len(latencies)) - 1])
