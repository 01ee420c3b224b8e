"""How the tools measure time and memory, and print their figures.

It imports only the standard library at the top, because one tool runs in a rival's environment.
"""

import json
import multiprocessing
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import clock_gettime, perf_counter, process_time
from typing import Any

# The command prints its own peak memory last, because the figure that a parent gets includes the parent's.
MEASURED_COMMAND = """
import atexit
from edge_cil.profiling.memory import peak_mb
from edge_cil.cli import main
atexit.register(lambda: print(peak_mb()))
main()
"""


@dataclass
class Times:
    """Seconds on the clock and on the CPU."""

    wall: float = 0.0
    cpu: float = 0.0

    def __sub__(self, other: "Times") -> "Times":
        return Times(self.wall - other.wall, self.cpu - other.cpu)

    def __truediv__(self, count: float) -> "Times":
        return Times(self.wall / count, self.cpu / count)

    @property
    def milliseconds(self) -> tuple[float, float]:
        return 1000 * self.wall, 1000 * self.cpu


def clocks(*pids: int) -> Times:
    """Read the clocks. CPU time is that of these processes, or else of this one and its finished children."""
    if pids:
        # This is Linux's id for a process's CPU clock. The times in /proc have steps of 10 ms.
        return Times(perf_counter(), sum(clock_gettime(~pid << 3 | 2) for pid in pids))
    return Times(perf_counter(), process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))


@contextmanager
def stopwatch(*pids: int) -> Iterator[Times]:
    """Give the times of the block, which are filled in when it ends."""
    times, started = Times(), clocks(*pids)
    yield times
    vars(times).update(vars(clocks(*pids) - started))


def timed(work: Callable[[], object], rounds: int = 1, pids: Sequence[int] = ()) -> Times:
    """Return the median times of the work."""
    all_times = []
    for _ in range(rounds):
        with stopwatch(*pids) as times:
            work()
        all_times.append(times)
    return median_times(all_times)


def median_times(all_times: Sequence[Times]) -> Times:
    return Times(median(one.wall for one in all_times), median(one.cpu for one in all_times))


def run_command(*arguments: object) -> tuple[Times, float]:
    """Run `edge-cil`. Return its times from launch to exit, and its peak memory in MB."""
    with stopwatch() as times:
        done = subprocess.run([sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)], capture_output=True)
    if done.returncode:
        sys.exit(f"edge-cil {arguments[0]} failed: {done.stderr.decode()}")
    return times, float(done.stdout.splitlines()[-1])


def in_new_process(work: Callable[..., Any], *arguments: object) -> Any:
    """Return the work's result. Its memory is then not counted as this process's, nor the reverse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def memory_mb(pid: int | None = None, mapped_files: bool = True) -> float:
    """Return a process's resident memory. The kernel takes mapped files back at will, so they can hide a leak."""
    import psutil

    memory = psutil.Process(pid).memory_info()
    return (memory.rss - (0 if mapped_files else memory.shared)) / 2**20


def percent(flags: Iterable[Any]) -> float:
    listed = list(map(bool, flags))
    return 100 * sum(listed) / len(listed)


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Floats get three significant digits, and None is an empty cell."""
    cells = [list(map(_cell, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
    return "" if value is None else str(value)


def show(title: str, **figures: Any) -> None:
    """Print figures as one line of JSON. Numpy's numbers count as plain ones."""
    plain = json.loads(json.dumps(figures, default=float), parse_float=lambda text: round(float(text), 2))
    print(json.dumps({"measure": title, **plain}), flush=True)


def check(claim: str, figure: object, holds: object) -> bool:
    """Print whether a claim holds, with the figure that decides it."""
    print(f"{'ok    ' if holds else 'FAILED'}  {claim}: {figure}", flush=True)
    return bool(holds)
