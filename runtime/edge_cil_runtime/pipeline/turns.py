"""How cameras share the engines."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from edge_cil_runtime.inference import InferenceQueue


class Turns:
    """A lock that is granted in the order in which it was asked for, so that no camera can starve another."""

    def __init__(self) -> None:
        self._line: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def taken(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._line.append(ticket)
                self._changed.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._changed.notify_all()


# Cameras with a budget answer one frame each in turn. A frame's clock starts with its turn, so more cameras lower each
# one's frame rate and leave its latency alone. There is one line for all engines, because they share the processor.
BUDGET_TURNS = Turns()


@contextmanager
def reserved(queues: Iterable[InferenceQueue]) -> Iterator[None]:
    """Reserve each engine once, and in the same order as every other camera does, which rules out a deadlock."""
    with ExitStack() as stack:
        for queue in sorted(set(queues), key=id):
            stack.enter_context(queue.reserved())
        yield
