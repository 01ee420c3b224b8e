"""The GPU encoders' cache of adapters."""

import numpy as np

from edge_cil_runtime.backends.gpu import MAX_BATCH, MAX_CACHE_BYTES, AdapterCache, adapter_cache_shape


def test_the_device_always_holds_the_batchs_adapters_however_few_rows_there_are():
    random, adapters = np.random.RandomState(0), [np.full(1, number, np.float32) for number in range(3 * MAX_BATCH)]
    cache, on_device = AdapterCache(np.zeros((MAX_BATCH, 1), np.float16)), np.full((MAX_BATCH, 1), -1.0)
    for size in random.randint(1, MAX_BATCH + 1, 500):
        batch = [adapters[index] for index in random.randint(len(adapters), size=size)]
        for position, row in list(cache.uploads(batch)):  # a GPU reads the rows only after all copies are queued
            on_device[position] = cache.rows[row]
        assert np.array_equal(on_device[:size], batch)
        assert not list(cache.uploads(batch))


def test_large_adapters_get_fewer_rows_but_never_less_than_a_batch():
    def rows(values):
        return adapter_cache_shape(np.empty(values, np.uint8), item_size=2)[0]

    assert rows(100) > rows(MAX_CACHE_BYTES // 40) == 20 and rows(MAX_CACHE_BYTES) == MAX_BATCH
