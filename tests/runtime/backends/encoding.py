"""What the backends' tests share."""

from contextlib import closing

import numpy as np

from edge_cil_runtime.backends import open_encoder
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.probes import probe_pictures

PICTURES = list(probe_pictures(224))


def read_network(folder):
    """Return a model's store, its network and its stored LayerNorm values."""
    store = Store(folder)
    network = store.manifest().network
    return store, network, store.get(network.backbone.norms)["norms"]


def opened(folder, backend):
    return closing(open_encoder(*read_network(folder), backend))


def embed(encoder, picture, norms, adapters):
    """Run one picture through each adapter."""
    return encoder.encode([picture] * len(adapters), norms, adapters)["embedding"]


def worst_error(found, expected):
    """Return the largest error of any pass, as a fraction of that pass's length."""
    assert found.dtype == np.float32 and found.shape == expected.shape
    difference, expected = ((array.reshape(len(found), -1)) for array in (found - expected, expected))
    return (np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)).max()


def random_calls(network, stored, sizes):
    """Make calls that return to the same few arrays in any order, as adaptation and the cascade do."""
    random, pictures = np.random.RandomState(0), list(probe_pictures(network.preprocessing.size))
    norms = [stored, *((stored * random.uniform(0.8, 1.2, stored.shape)).astype(np.float32) for _ in range(2))]
    adapters = [None, *random.normal(0, 0.2, (4, *network.adapter_shape)).astype(np.float32)]
    for array in (*pictures, *norms[1:], *adapters[1:]):
        array.flags.writeable = False

    def pick(choices, count):
        return [choices[index] for index in random.randint(len(choices), size=count)]

    return [(pick(pictures, size), *pick(norms, 1), pick(adapters, size)) for size in sizes]
