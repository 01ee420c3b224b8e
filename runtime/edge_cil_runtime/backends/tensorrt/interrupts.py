"""Keeping Ctrl-C out of TensorRT's callbacks.

Python raises KeyboardInterrupt in whatever code the main thread runs next. During a build, that is our logger or
progress monitor, and the bindings catch and discard every exception from those.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

POLL_INTERVAL = 0.1  # seconds; an endless wait cannot be interrupted on every system


def run_interruptibly(work: Callable[[threading.Event], None]) -> None:
    """Run `work` off the main thread. On an interrupt, set its event, wait for it to stop, and raise the interrupt."""
    cancelled = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        work(cancelled)
        return
    with ThreadPoolExecutor(1, "tensorrt") as pool:
        try:
            future = pool.submit(work, cancelled)
            while not future.done():
                wait([future], POLL_INTERVAL)
        except BaseException:
            cancelled.set()
            raise
    try:
        future.result()
    finally:
        del future  # break the cycle through the traceback, which would keep a failed build's memory
