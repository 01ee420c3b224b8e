"""The one interface to every engine. A backend only moves tensors and runs a graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, LayerNorm
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.threads import cores

MAX_LANES = 8

FLOATS: dict[str, type[np.floating]] = {"fp16": np.float16, "fp32": np.float32}


class Unavailable(EdgeCilError):
    """This machine lacks something that the backend needs."""


class EngineFailed(EdgeCilError):
    """An engine could not be built or run, or gave wrong outputs."""


@dataclass(frozen=True)
class Graph:
    """An export, and where its files lie."""

    network: Network
    export: Export
    folder: Path
    cache: Path  # for what a backend compiles; it may not exist yet, or not be writable

    def path(self, suffix: str) -> Path:
        return self.export.path(self.folder, suffix)

    def with_layernorm(self, layernorm: LayerNorm) -> "Graph":
        return replace(self, export=self.export.with_layernorm(layernorm))


class Backend(ABC):
    name: str
    lanes = 1  # how many threads may call `embed` at once
    has_parallel_form = False  # whether opening it as `parallel` makes a difference
    layernorm: LayerNorm = "input"

    def __init__(self, network: Network, precision: str) -> None:
        self.network, self.precision = network, precision
        self.no_adapter = np.zeros(network.adapter_shape, np.float32)

    @abstractmethod
    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        """One picture [size, size, 3] uint8, once through each adapter (None: through none), as [adapters, width].

        `norms` and adapters are float32 and never changed in place, so a backend may skip uploading the same object.
        """

    def close(self) -> None:  # noqa: B027 (most backends hold nothing that the garbage collector cannot free)
        """Give back what the engine holds."""


def cpu_lanes(parallel: bool) -> int:
    """A frame on each core gives more frames a second than all cores on each frame, which answers soonest."""
    return min(cores(), MAX_LANES) if parallel else 1
