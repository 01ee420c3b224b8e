"""The GPU, through pycuda."""

import ctypes
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from edge_cil_runtime.backends.base import EngineFailed, Unavailable
from edge_cil_runtime.backends.tensorrt.library import import_dependency

log = logging.getLogger("edge_cil")

# From cuda.h.
STREAM_NON_BLOCKING = 1
STREAM_ATTRIBUTE_PRIORITY = 8
AttributeValue = ctypes.c_int * 16

HIGH_PRIORITY = -1  # the default is 0, which is the lowest


class Device:
    """The first GPU. It uses the primary context, as torch does, because handles are invalid in any other context."""

    def __init__(self) -> None:
        cuda = self.cuda = import_dependency("pycuda.driver")
        try:
            cuda.init()
            device = cuda.Device(0)
            self._context = device.retain_primary_context()
            major, minor = device.compute_capability()
            units = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        except cuda.Error as error:
            raise Unavailable(f"the tensorrt backend finds no GPU ({error}); run: edge-cil doctor") from error
        # Every Orin has the same name, but they differ in their multiprocessors.
        self.name = f"{device.name()}, compute capability {major}.{minor}, {units} multiprocessors"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in this thread. pycuda aborts if a thread ends with a context still pushed."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self.cuda.Error as error:
            raise EngineFailed(f"CUDA failed: {error}") from error

    def high_priority_stream(self) -> Any:
        """Create a stream whose kernels run ahead of adaptation's, and never wait for the default stream."""
        stream = self.cuda.Stream(STREAM_NON_BLOCKING)
        if status := raise_priority(stream.handle):
            log.warning("frames cannot be given priority over adaptation on this GPU (CUDA error %d)", status)
        return stream


@cache
def open_device() -> Device:
    return Device()


def driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def raise_priority(stream: int) -> int:
    """Call the driver directly, since pycuda cannot set a priority. Return its status, which is 0 on success."""
    return driver().cuStreamSetAttribute(
        ctypes.c_void_p(stream), STREAM_ATTRIBUTE_PRIORITY, AttributeValue(HIGH_PRIORITY)
    )
