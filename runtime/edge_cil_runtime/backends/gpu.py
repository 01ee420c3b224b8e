"""What the GPU encoders share: the batch size, and a cache of adapters that allocates nothing after it is created."""

from collections.abc import Iterator, Sequence

import numpy as np

MAX_BATCH = 8
MAX_CACHED_ADAPTERS = 64
MAX_CACHE_BYTES = 32 << 20


def adapter_cache_shape(adapter: np.ndarray, item_size: int) -> tuple[int, ...]:
    """The cache has a row for each adapter, and always holds a whole batch."""
    rows = min(MAX_CACHE_BYTES // (adapter.size * item_size), MAX_CACHED_ADAPTERS)
    return max(rows, MAX_BATCH), *adapter.shape


class AdapterCache:
    """Keeps recently used adapters in pinned memory, converted to the engine's precision, ready to upload."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        # By id, least recently used first. An entry holds its array, so that no other array can get the same id.
        self._entries: dict[int, tuple[np.ndarray, int]] = {}
        self._on_device: list[np.ndarray | None] = [None] * MAX_BATCH

    def uploads(self, adapters: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
        """Yield (position in the batch, cache row) for each adapter that the engine's input does not hold yet.

        The caller must finish these copies before the next call, which may overwrite their rows.
        """
        for position, adapter in enumerate(adapters):
            if self._on_device[position] is not adapter:
                yield position, self._row(adapter)
                self._on_device[position] = adapter

    def _row(self, adapter: np.ndarray) -> int:
        if id(adapter) in self._entries:
            _, row = self._entries.pop(id(adapter))
        else:
            row = len(self._entries)
            if row == len(self.rows):
                _, row = self._entries.pop(next(iter(self._entries)))
            with np.errstate(over="ignore"):  # an overflow shows in the outputs, where callers look for it
                self.rows[row] = adapter
        self._entries[id(adapter)] = adapter, row
        return row
