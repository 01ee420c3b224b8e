"""Arrays that were made ready for the GPU before, so that a switch back to one costs next to nothing."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Ready = TypeVar("Ready")

KEPT_NORMS = 2  # the stored values and the adapted ones
KEPT_ADAPTERS = 64
MAX_BATCH = 5  # the default top-K; more adapters than this run as several batches


class Uploads(Generic[Ready]):
    """Knows an array by its identity, and forgets the one that has gone unused the longest."""

    def __init__(self, upload: Callable[[np.ndarray], Ready], kept: int) -> None:
        self._upload, self._kept = upload, kept
        self._entries: dict[int, tuple[np.ndarray, Ready]] = {}  # each holds its array, so that no other gets its id

    def __getitem__(self, array: np.ndarray) -> Ready:
        key = id(array)
        entry = self._entries[key] = self._entries.pop(key) if key in self._entries else (array, self._upload(array))
        if len(self._entries) > self._kept:
            del self._entries[next(iter(self._entries))]
        return entry[1]

    def clear(self) -> None:
        self._entries.clear()
