"""pycuda.driver. A stream does its work only when it is waited for, so that any slip in ordering changes the result."""

import itertools
import threading
import weakref
from collections import Counter

import numpy as np

_threads = threading.local()
_addresses = itertools.count(1 << 32, 1 << 28)
_allocations, _pinned, _streams = (weakref.WeakValueDictionary() for _ in range(3))
_calls = Counter()
_machine = {}


def _reset():
    _calls.clear()
    _machine.update(name="Double", gpus=1, initialised=False)


def _stack():
    return vars(_threads).setdefault("contexts", [])


def _need_context():
    assert _stack(), "the primary context is not current in this thread"


def _device_bytes(pointer, size):
    start = int(pointer) // (1 << 28) * (1 << 28)
    assert start in _allocations, "this device memory was freed, or never allocated"
    view = _allocations[start]._bytes[int(pointer) - start :][:size]
    assert len(view) == size, "past the end of an allocation"
    return view


def _pinned_bytes(array):
    pinned = any(0 <= array.ctypes.data - start < block.nbytes for start, block in _pinned.items())
    assert array.flags.c_contiguous and pinned, "an asynchronous copy needs pinned memory"
    return array.reshape(-1).view(np.uint8)


def _enqueue(handle, name, work):
    _need_context()
    assert type(handle) is int and handle in _streams, "use a live stream of your own, not the default one"
    _calls[name] += 1
    _streams[handle]._queue.append(work)


class Error(Exception):
    pass


class device_attribute:
    MULTIPROCESSOR_COUNT = 16


def init(flags=0):
    if not _machine["gpus"]:
        raise Error("cuInit failed: no CUDA-capable device is detected")
    _machine["initialised"] = True


class Device:
    def __init__(self, number):
        assert _machine["initialised"] and number == 0

    def name(self):
        return _machine["name"]

    def compute_capability(self):
        return 8, 7

    def get_attribute(self, attribute):
        return {device_attribute.MULTIPROCESSOR_COUNT: 8}[attribute]

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        _stack().append(self)

    @staticmethod
    def pop():
        _stack().pop()


class Stream:
    def __init__(self, flags=0):
        _need_context()
        self._handle, self._queue, self._flags, self._priority = next(_addresses), [], flags, 0
        _streams[self._handle] = self

    @property
    def handle(self):
        return self._handle

    def synchronize(self):
        _need_context()
        while self._queue:
            self._queue.pop(0)()


class DeviceAllocation:
    def __int__(self):
        return self._address


def mem_alloc(size):
    _need_context()
    _calls["mem_alloc"] += 1
    memory = DeviceAllocation()
    memory._address, memory._bytes = next(_addresses), np.full(size, 255, np.uint8)  # NaN in every float type
    _allocations[memory._address] = memory
    return memory


def pagelocked_empty(shape, dtype):
    _need_context()
    _calls["pagelocked_empty"] += 1
    array = np.empty(shape, dtype)
    _pinned[array.ctypes.data] = array
    _pinned_bytes(array)[:] = 255
    return array


def memcpy_htod_async(dest, src, stream):
    address, source = int(dest), _pinned_bytes(src)
    _enqueue(stream.handle, "htod", lambda: np.copyto(_device_bytes(address, len(source)), source))


def memcpy_dtoh_async(dest, src, stream):
    address, target = int(src), _pinned_bytes(dest)
    _enqueue(stream.handle, "dtoh", lambda: np.copyto(target, _device_bytes(address, len(target))))


class _Driver:
    """libcuda, as ctypes shows it."""

    def cuStreamSetAttribute(self, stream, attribute, value):
        _need_context()
        assert attribute == 8 and len(bytes(value)) == 64
        _streams[stream.value]._priority = value[0]
        return 0
