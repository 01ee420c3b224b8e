"""The backends that run the network, and the choice among them."""

import importlib
import importlib.util
import logging
import platform
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import get_args

import numpy as np

from edge_cil_runtime.backends.base import Encoder, EngineFailed, Graph, Unavailable
from edge_cil_runtime.backends.bias import Bias
from edge_cil_runtime.backends.parity import check_parity
from edge_cil_runtime.backends.tensorrt.fallbacks import open_first_working
from edge_cil_runtime.errors import EdgeCilError, how_to_install
from edge_cil_runtime.model.exports import BIAS, DamagedExport, Export, LayerNorm, damaged_exports, read_exports
from edge_cil_runtime.model.manifest import Network, id_of
from edge_cil_runtime.model.store import Store

log = logging.getLogger("edge_cil")

TARGETS = ("tensorrt", "openvino", "onnxruntime")  # usually fastest first; each is also its library's module name


def cpu_name() -> str:
    """Return the CPU's model, with the instruction sets that decide which backend is fastest."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    features = [
        flag for flag in fields.get("flags", "").split() if re.search("vnni|bf16|amx_int8|^avx2|^avx512f", flag)
    ]
    return " ".join([fields.get("model name", platform.machine()), *features])


def is_installed(target: str) -> bool:
    return importlib.util.find_spec(target) is not None


def open_graph(graph: Graph) -> Encoder:
    """Open exactly this graph, without checking its outputs."""
    target = graph.export.target
    try:
        return importlib.import_module(f"{__name__}.{target}").open_graph(graph)
    except EdgeCilError:
        raise
    except Exception as error:  # each library has errors of its own, with no common base
        raise EngineFailed(f"{target} cannot load its graph: {' '.join(str(error).split())}") from error


def open_proven(graph: Graph, norms: np.ndarray, retry: bool = False) -> Encoder:
    """Open an encoder that passes its parity check.

    TensorRT may fall back to another LayerNorm mode or precision. `retry` also tries the engines that failed before.
    """

    def open_checked(variant: Graph) -> Encoder:
        with ExitStack() as on_failure:
            encoder = on_failure.enter_context(closing(open_graph(variant)))
            check_parity(encoder, norms, variant.export)
            on_failure.pop_all()
            return encoder

    if graph.export.target == "tensorrt":
        return open_first_working(graph, open_checked, retry)
    return open_checked(graph)


def open_encoder(store: Store, network: Network, norms: np.ndarray, name: str) -> Encoder:
    """Open the named backend, or for "auto" the fastest one that passes its parity check on this machine."""
    for export in named_exports(store, network, name):
        try:
            return _open_corrected(Graph(network, export, store.exports, store.cache), norms)
        except (DamagedExport, EngineFailed, Unavailable) as failure:
            if name != "auto":
                raise
            log.warning("%s; trying the next backend", failure)
    if not is_installed("torch"):
        extra = "openvino" if "openvino" in read_exports(store, network) and not is_installed("openvino") else "train"
        raise EdgeCilError(
            f"{store.folder} has no export that runs here, and torch is not installed; either export it on the "
            f"machine that trained it (edge-cil export MODEL --target onnxruntime), or add the {extra} extra; "
            f"{how_to_install(extra)}"
        )
    return importlib.import_module(f"{__name__}.torch").open_network(store, network, norms)


def _open_corrected(graph: Graph, norms: np.ndarray) -> Encoder:
    """The bias is set after the parity check, which compares uncorrected outputs."""
    export = graph.export
    bias = Bias.from_bytes(graph.path(BIAS).read_bytes()) if export.bias else None
    encoder = open_proven(graph, norms)
    if export.precision == "int8":
        encoder.bias, encoder.int8_id = bias, int(id_of(*sorted(export.all_files.values()))[:8], 16) or 1
    return encoder


def named_exports(store: Store, network: Network, name: str) -> list[Export]:
    """Return the named backend's export, or for "auto" all whose library is installed, fastest first."""
    if name == "torch":
        return []
    exports, damaged = read_exports(store, network), damaged_exports(store, network)
    if name in damaged:
        raise damaged[name]
    if name == "auto":
        for damage in damaged.values():
            log.warning("%s", damage)
        return _fastest_first(exports)
    if name not in exports:
        raise EdgeCilError(
            f"{store.folder} is not exported for {name}; run: edge-cil export {store.folder} --target {name}"
        )
    return [exports[name]]


def forms(export: Export) -> list[Export]:
    """Return the export once for each way in which its engine can receive LayerNorm values."""
    return [export.with_layernorm(way) for way in get_args(LayerNorm)] if export.target == "tensorrt" else [export]


def _fastest_first(exports: dict[str, Export]) -> list[Export]:
    """The timings that were measured at export decide only if they were taken on the same kind of CPU."""
    runnable = [exports[target] for target in TARGETS if target in exports and is_installed(target)]
    here = cpu_name()
    if all(export.cpu == here for export in runnable if export.target != "tensorrt"):
        runnable.sort(key=lambda export: (export.target != "tensorrt", export.pass_ms))
    return runnable
