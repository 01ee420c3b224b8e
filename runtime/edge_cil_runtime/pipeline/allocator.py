"""Keeping the C library from holding on to memory that a long run has freed."""

import ctypes
import os
import platform

M_ARENA_MAX = -8  # from glibc's malloc.h
ARENAS = 2


def share_heaps() -> None:
    """Make all threads allocate from a few heaps. It affects the whole process, so only a command calls it, at once.

    glibc gives threads up to eight heaps a core, and each stays as large as it has ever been. Cameras, lessons and
    reconnections run on many threads, so a run's memory would creep up although it holds no more than before.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, ARENAS)
