"""Built engines, as a cache that is keyed on all that they depend on."""

import logging
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_cil_runtime.backends.base import Graph
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.tensorrt.build import WORKSPACE, build
from edge_cil_runtime.backends.tensorrt.graphs import norm_names, with_norms_input
from edge_cil_runtime.backends.tensorrt.library import checked
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import Damaged, read_by_digest, write_by_digest
from edge_cil_runtime.model.manifest import digest_of

log = logging.getLogger("edge_cil")


def load_engine(trt: Any, runtime: Any, graph: Graph, gpu: str) -> Any:
    export, network = graph.export, graph.network
    machine = graph.cache / "tensorrt" / _key(trt.__version__, gpu, platform.machine())
    folder = machine / _key(export.files[".onnx"], export.layernorm, MAX_BATCH, WORKSPACE)
    if (plan := _read(folder, ".engine")) and (engine := runtime.deserialize_cuda_engine(plan)) is not None:
        return engine
    content, refittable = graph.path(".onnx").read_bytes(), norm_names(network)
    if export.layernorm == "input":
        content, refittable = with_norms_input(content, network), []
    log.info("building the %s engine for this GPU (%s); it is done once, and can take minutes", export.label, gpu)
    plan, timings = build(trt, content, refittable, _read(machine, ".timings"))
    try:
        _replace(folder, ".engine", plan)
        _replace(machine, ".timings", timings)
    except (EdgeCilError, OSError) as error:
        log.warning("the engine will be built again at the next start: %s", error)
    return checked(trt, runtime.deserialize_cuda_engine(plan), "load the engine that it built")


def _key(*parts: object) -> str:
    return digest_of(repr(parts).encode())


def _read(folder: Path, suffix: str) -> bytes:
    """Empty unless the file is there and whole: TensorRT trusts what it is given."""
    for path in folder.glob(f"*{suffix}"):
        with suppress(Damaged):
            return read_by_digest(path)
    return b""


def _replace(folder: Path, suffix: str, content: bytes) -> None:
    written = write_by_digest(folder, suffix, content)
    for path in set(folder.glob(f"*{suffix}")) - {written}:
        path.unlink(missing_ok=True)
