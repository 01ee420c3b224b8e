import platform
import subprocess
import sys

import pytest

from edge_cil_runtime.pipeline.allocator import ARENAS

SIX_THREADS = """
import ctypes, threading
from edge_cil_runtime.pipeline.allocator import share_heaps
share_heaps()
all_started = threading.Barrier(7)
for _ in range(6):
    threading.Thread(target=lambda: (bytearray(10_000), all_started.wait())).start()
all_started.wait()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it concerns glibc alone")
def test_threads_share_a_few_heaps():
    report = subprocess.run([sys.executable, "-c", SIX_THREADS], capture_output=True, text=True, check=True).stderr
    assert report.count("Arena ") == ARENAS
