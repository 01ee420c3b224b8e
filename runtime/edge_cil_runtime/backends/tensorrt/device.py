"""The GPU, through pycuda."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from edge_cil_runtime.backends.base import EngineFailed, Unavailable
from edge_cil_runtime.backends.tensorrt.library import import_part

log = logging.getLogger("edge_cil")

# From cuda.h.
STREAM_NON_BLOCKING = 1
STREAM_ATTRIBUTE_PRIORITY = 8
AttributeValue = ctypes.c_int * 16

URGENT = -1  # streams start at 0, which is the lowest priority


class Device:
    """On the primary context, which torch also uses. Handles from any other would be invalid there."""

    def __init__(self) -> None:
        cuda = self.cuda = import_part("pycuda.driver")
        try:
            cuda.init()
            device = cuda.Device(0)
            self._context = device.retain_primary_context()
        except cuda.Error as error:
            raise Unavailable(f"the tensorrt backend finds no GPU ({error}); run: edge-cil doctor") from error
        major, minor = device.compute_capability()
        units = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)  # every Orin has the same name
        self.name = f"{device.name()}, compute capability {major}.{minor}, {units} multiprocessors"

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context is current in one thread, and pycuda aborts a thread that ends with one still pushed."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self.cuda.Error as error:
            raise EngineFailed(f"CUDA failed: {error}") from error

    def high_priority_stream(self) -> Any:
        """Its kernels go ahead of the side-path's, and never wait for the default stream."""
        stream = self.cuda.Stream(STREAM_NON_BLOCKING)
        if status := raise_priority(stream.handle):
            log.warning("frames cannot go ahead of adaptation on this GPU (CUDA error %d)", status)
        return stream


@cache
def open_device() -> Device:
    return Device()


def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def raise_priority(stream: int) -> int:
    """The driver's status. pycuda has no call for this."""
    return driver().cuStreamSetAttribute(ctypes.c_void_p(stream), STREAM_ATTRIBUTE_PRIORITY, AttributeValue(URGENT))
