"""How many threads to use, and helpers that spread work over them. Decoders and engines release the GIL."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    """The number of cores that this process can keep busy, given its CPU affinity and its container's CPU quota."""
    return math.ceil(min(_visible_cores(), cpu_quota()))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota of this process's cgroup and its ancestors, in cores. Infinite if there is none."""
    quotas = [math.inf]
    membership = root / "proc/self/cgroup"
    for line in os.fsdecode(membership.read_bytes()).splitlines() if os.access(membership, os.R_OK) else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and version 2 does not.
        mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)):
            with suppress(OSError):  # a container sees only some of these folders
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota.isdecimal():  # "max" and "-1" mean no limit
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def limit_library_threads() -> None:
    """Keep BLAS and torch within the CPU quota. They would start a thread for each of the host's cores."""
    if cores() == _visible_cores() or "OMP_NUM_THREADS" in os.environ:
        return
    os.environ["OMP_NUM_THREADS"] = str(cores())  # for libraries that load later
    if "numpy" in sys.modules:
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().lib_controllers:
            library.set_num_threads(min(library.num_threads, cores()))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(torch.get_num_threads(), cores()))


def blas_threads(most: int | None) -> AbstractContextManager[object]:
    return _thread_pools().limit(limits=most, user_api="blas")


def ordered_map(work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int) -> Iterator[Result]:
    """Like `map`, on threads. Exactly `ahead` further items are in progress, so memory stays flat and runs repeat."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
