"""The engines that run the network, and the choice among them."""

import importlib
import importlib.util
import logging
import platform
import re
from pathlib import Path

import numpy as np

from edge_cil_runtime.backends.base import Backend, Graph
from edge_cil_runtime.backends.proof import ProofFailed, prove
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.exports import Export, read_exports
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store

log = logging.getLogger("edge_cil")

TARGETS = ("tensorrt", "openvino", "onnxruntime")  # usually from the fastest; each is also its library's name


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    features = [
        flag for flag in fields.get("flags", "").split() if re.search("vnni|bf16|amx_int8|^avx2|^avx512f", flag)
    ]
    return " ".join([fields.get("model name", platform.machine()), *features])


def is_installed(target: str) -> bool:
    return importlib.util.find_spec(target) is not None


def open_graph(graph: Graph, parallel: bool = False) -> Backend:
    """`parallel` asks for the most frames a second, instead of the soonest answer."""
    target = graph.export.target
    require(target, "tensorrt" if target == "tensorrt" else "all")
    return importlib.import_module(f"{__name__}.{target}").open_graph(graph, parallel)


def open_backend(store: Store, network: Network, norms: np.ndarray, name: str, parallel: bool = False) -> Backend:
    """The named backend, or for "auto" the fastest that passes its self-check here."""
    exports = {} if name == "torch" else read_exports(store, network)
    if name not in ("auto", "torch", *exports):
        raise EdgeCilError(
            f"{store.folder} is not exported for {name}; run: edge-cil export {store.folder} --target {name}"
        )
    for export in _fastest_first(exports) if name == "auto" else [exports[name]] if exports else []:
        try:
            backend = open_graph(Graph(network, export, store.exports, store.cache), parallel)
            prove(backend, norms, export)
            return backend
        except ProofFailed as failure:
            if name != "auto":
                raise
            log.warning("%s; trying the next backend", failure)
    if not is_installed("torch"):
        raise EdgeCilError(
            f"{store.folder} has no export that runs here, and torch is not installed; "
            "export it where it was trained, or in the edge-cil folder run: pip install '.[train]'"
        )
    return importlib.import_module(f"{__name__}.torch").open_network(store, network, norms)


def _fastest_first(exports: dict[str, Export]) -> list[Export]:
    runnable = [exports[target] for target in TARGETS if target in exports and is_installed(target)]
    here = cpu_name()
    if all(export.cpu == here for export in runnable if export.target != "tensorrt"):
        runnable.sort(key=lambda export: (export.target != "tensorrt", export.pass_ms))
    return runnable
