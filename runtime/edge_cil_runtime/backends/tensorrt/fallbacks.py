"""What a device tries when an engine cannot be built, or fails its parity check."""

import logging
from collections.abc import Callable
from dataclasses import replace

from edge_cil_runtime.backends.base import Encoder, EngineFailed, Graph
from edge_cil_runtime.backends.tensorrt.engines import forget_failure, record_failure, recorded_failure

log = logging.getLogger("edge_cil")


def open_first_working(graph: Graph, open_checked: Callable[[Graph], Encoder], retry: bool) -> Encoder:
    """Try LayerNorm as an input after a refit, and FP32 after FP16.

    A failed engine is skipped at later starts, unless `retry` is set, since each attempt can take minutes. Failures
    are recorded only once another engine works: when all fail, the cause may be temporary, such as a lack of memory.
    """
    *preferred, last = _variants(graph)
    failures: list[tuple[Graph, str]] = []
    for variant in preferred:
        if retry:
            forget_failure(variant)
        elif cause := recorded_failure(variant):
            log.warning(
                "skipping the %s engine, which failed here before (%s); "
                "to try it again, run: edge-cil export %s --target tensorrt",
                variant.export.label,
                cause,
                graph.cache.parent,
            )
            continue
        try:
            encoder = open_checked(variant)
            break
        except EngineFailed as failure:
            log.warning("the %s engine failed (%s); trying the next kind", variant.export.label, failure)
            failures.append((variant, str(failure)))
    else:
        encoder = open_checked(last)
    for variant, cause in failures:
        record_failure(variant, cause)
    return encoder


def _variants(graph: Graph) -> list[Graph]:
    export = graph.export
    return [
        replace(graph, export=export.model_copy(update={"precision": precision, "layernorm": layernorm}))
        for precision in dict.fromkeys([export.precision, "fp32"])
        for layernorm in dict.fromkeys([export.layernorm, "input"])
    ]
