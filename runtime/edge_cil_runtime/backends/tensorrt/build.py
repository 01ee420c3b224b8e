"""Building an engine from an ONNX graph. The network is strongly typed, so the graph sets the precision."""

import logging
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from edge_cil_runtime.backends.base import EngineFailed
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.tensorrt.library import checked, logger

log = logging.getLogger("edge_cil")

WORKSPACE = 1 << 30  # the default is all of the GPU's memory, which on a Jetson is the system's
AUXILIARY_STREAMS = 0  # TensorRT would create these itself, without the high priority of the frames' stream
BUILD_OPTIONS = (MAX_BATCH, WORKSPACE, AUXILIARY_STREAMS)
PROGRESS_INTERVAL = 10.0  # seconds


def parse(trt: Any, builder: Any, content: bytes, refittable: Sequence[str]) -> tuple[Any, Any]:
    """Return the network and its parser. The parser owns the weights, so keep it until the build ends."""
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = checked(trt, builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse(content):
        causes = "; ".join(" ".join(str(parser.get_error(index)).split()) for index in range(parser.num_errors))
        raise EngineFailed(f"TensorRT {trt.__version__} could not read the graph: {causes}")
    for name in refittable:
        checked(trt, network.mark_weights_refittable(name), f"mark {name} as refittable")
    return network, parser


def build(
    trt: Any, content: bytes, refittable: Sequence[str], timings: bytes, cancelled: threading.Event | None = None
) -> tuple[bytes, bytes]:
    """Return the serialised engine and the updated timing cache. Setting `cancelled` stops the build."""
    builder = trt.Builder(logger(trt))
    network, _parser = parse(trt, builder, content, refittable)
    config = checked(trt, builder.create_builder_config(), "configure a build")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE)
    config.max_aux_streams = AUXILIARY_STREAMS
    if refittable:
        config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)  # plain REFIT disables fusions throughout the graph
    profile = checked(trt, builder.create_optimization_profile(), "create a profile")
    for tensor in map(network.get_input, range(network.num_inputs)):
        batch, *rest = tensor.shape
        if batch == -1:
            profile.set_shape(tensor.name, (1, *rest), (1, *rest), (MAX_BATCH, *rest))
    checked(trt, config.add_optimization_profile(profile) >= 0, "add the optimisation profile")
    cache = _attach_timings(trt, config, timings)
    config.progress_monitor = _monitor = _progress_monitor(trt, cancelled or threading.Event())
    plan = checked(trt, builder.build_serialized_network(network, config), "build the engine")
    return bytes(plan), bytes(checked(trt, cache.serialize(), "save its timings"))


def _attach_timings(trt: Any, config: Any, timings: bytes) -> Any:
    """Start from an empty timing cache if TensorRT rejects the stored one."""
    for content in (timings, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return checked(trt, None, "create a timing cache")


def _progress_monitor(trt: Any, cancelled: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.started = self.reported = monotonic()
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if monotonic() - self.reported >= PROGRESS_INTERVAL:
                self.reported = monotonic()
                where = f"{phase_name}, step {step + 1} of {self.steps.get(phase_name)}"
                log.info("building for %.0f s: %s", self.reported - self.started, where)
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()
