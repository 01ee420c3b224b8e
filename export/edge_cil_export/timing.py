"""Compare engines' speed in a way that other work on the machine hardly changes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from time import perf_counter

import numpy as np

from edge_cil_runtime.backends import open_graph
from edge_cil_runtime.backends.base import Graph
from edge_cil_runtime.probes import probe_pictures

ROUNDS = 6
PASSES = 2  # in a row, because the first shares the cores with the previous engine's spinning threads


def best_pass_ms(graphs: Sequence[Graph], norms: Sequence[np.ndarray]) -> list[float]:
    """Return each graph's fastest pass, with its own LayerNorm values.

    The graphs take turns, so that a busy spell slows all of them alike.
    """
    pictures = [probe_pictures(graph.network.preprocessing.size)[0] for graph in graphs]
    best = [math.inf] * len(graphs)
    with ExitStack() as stack:
        encoders = [stack.enter_context(closing(open_graph(graph))) for graph in graphs]
        for number, encoder in [*enumerate(encoders)] * ROUNDS:
            for _ in range(PASSES):
                started = perf_counter()
                encoder.encode([pictures[number]], norms[number], [None])
                best[number] = min(best[number], 1000 * (perf_counter() - started))
    return best
