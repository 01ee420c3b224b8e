"""The cache of built engines, and of the reasons why others could not be used."""

import logging
import platform
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_cil_runtime.backends.base import Graph
from edge_cil_runtime.backends.tensorrt.build import BUILD_OPTIONS, build
from edge_cil_runtime.backends.tensorrt.device import open_device
from edge_cil_runtime.backends.tensorrt.graphs import engine_graph, norm_names
from edge_cil_runtime.backends.tensorrt.library import checked, load_tensorrt
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import PARTIAL, Damaged, read_by_digest, write_by_digest
from edge_cil_runtime.model.manifest import digest_of

log = logging.getLogger("edge_cil")


def load_engine(trt: Any, runtime: Any, graph: Graph, cancelled: threading.Event) -> Any:
    """Load the graph's engine from the cache, or build and cache it."""
    export, folder = graph.export, _engine_folder(graph)
    if (plan := _read(folder, ".engine")) and (engine := runtime.deserialize_cuda_engine(plan)) is not None:
        return engine
    content = engine_graph(graph.path(".onnx").read_bytes(), graph.network, export)
    refittable = norm_names(graph.network) if export.layernorm == "refit" else []
    log.info("building the %s engine for %s; this is done once, and can take minutes", export.label, open_device().name)
    plan, timings = build(trt, content, refittable, _read(folder.parent, ".timings"), cancelled)
    try:
        _replace(folder, ".engine", plan)
        _replace(folder.parent, ".timings", timings)
    except (EdgeCilError, OSError) as error:
        log.warning("the engine will be built again at the next start: %s", error)
    return checked(trt, runtime.deserialize_cuda_engine(plan), "load the engine that it built")


def recorded_failure(graph: Graph) -> str:
    """Return why this engine failed on this machine before, or an empty string."""
    return _read(_engine_folder(graph), ".failure").decode()


def record_failure(graph: Graph, cause: str) -> None:
    with suppress(EdgeCilError, OSError):  # `load_engine` has warned about a cache that cannot be written
        _replace(_engine_folder(graph), ".failure", cause.encode())


def forget_failure(graph: Graph) -> None:
    with suppress(OSError):
        for path in _engine_folder(graph).glob("*.failure"):
            path.unlink()


def _engine_folder(graph: Graph) -> Path:
    """The path depends on everything that the engine does. All engines of one machine share the parent folder."""
    export = graph.export
    machine = _key(load_tensorrt().__version__, open_device().name, platform.machine())
    engine = _key(export.files[".onnx"], export.precision, export.layernorm, BUILD_OPTIONS)
    return graph.cache / "tensorrt" / machine / engine


def _key(*parts: object) -> str:
    return digest_of(repr(parts).encode())


def _read(folder: Path, suffix: str) -> bytes:
    """Return nothing for a missing or damaged file, because TensorRT does not validate what it loads."""
    for path in folder.glob(f"*{suffix}"):
        with suppress(Damaged):
            return read_by_digest(path)
    return b""


def _replace(folder: Path, suffix: str, content: bytes) -> None:
    written = write_by_digest(folder, suffix, content)
    for path in {*folder.glob(f"*{suffix}"), *folder.glob(f".*{PARTIAL}")} - {written}:  # a killed build leaves parts
        path.unlink(missing_ok=True)
