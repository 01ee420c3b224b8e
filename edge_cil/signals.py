"""Ctrl-C and SIGTERM as a normal way to end a command."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def on_signals(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` at the first signal. A second one ends the process at once."""

    def handle(*_: object) -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        action()

    before = [signal.signal(number, handle) for number in SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def ended_by_signals() -> Iterator[None]:
    """Leave the block at a signal, as if it had finished."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), on_signals(interrupt):
        yield
