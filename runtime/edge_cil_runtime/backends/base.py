"""The interface that every backend implements. An encoder only moves tensors and runs the network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_cil_runtime.backends.bias import Bias
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, LayerNorm
from edge_cil_runtime.model.manifest import Network

FLOATS: dict[str, type[np.floating]] = {"fp16": np.float16, "fp32": np.float32}

Features = dict[str, np.ndarray]  # by output name; each array is float32, with a row for each pass


class Unavailable(EdgeCilError):
    """This machine lacks something that the backend needs."""


class EngineFailed(EdgeCilError):
    """An engine could not be built or run, or gave wrong outputs."""


@dataclass(frozen=True)
class Graph:
    """An exported network, and the folders that belong to it."""

    network: Network
    export: Export
    folder: Path
    cache: Path  # for compiled engines; it may be missing or read-only

    def path(self, suffix: str) -> Path:
        return self.export.path(self.folder, suffix)

    def with_layernorm(self, layernorm: LayerNorm) -> "Graph":
        return replace(self, export=self.export.with_layernorm(layernorm))


class Pass(NamedTuple):
    """One picture through one adapter."""

    picture: np.ndarray
    adapter: np.ndarray


class Encoder(ABC):
    """Turns pictures into features. It knows no classes, and only one thread may call it at a time."""

    name: str
    layernorm: LayerNorm = "input"
    outputs = frozenset({"embedding"})  # the outputs that it supports
    bias: Bias | None = None  # it is removed from every embedding
    int8_id = 0  # differs between int8 exports, and is stored with their embeddings; 0 means float
    max_batch = 1  # larger batches are accepted, but are no faster per picture

    def __init__(self, network: Network, precision: str) -> None:
        self.network, self.precision = network, precision
        self.no_adapter = np.zeros(network.adapter_shape, np.float32)  # an adapter of zeros changes nothing

    def encode(
        self,
        pictures: Sequence[np.ndarray],
        norms: np.ndarray,
        adapters: Sequence[np.ndarray | None],
        outputs: Sequence[str] = ("embedding",),
    ) -> Features:
        """Run each picture through the network with its own adapter. No result depends on the rest of the batch.

        Never change `norms` or an adapter in place: an encoder skips the upload of an array that it has seen.

        Args:
            pictures: Any number of [size, size, 3] uint8 RGB arrays. The same array may appear several times.
            norms: The float32 LayerNorm values for the whole batch.
            adapters: A float32 adapter for each picture, or None for the plain backbone.
            outputs: The names of the outputs to return, from `self.outputs`.

        Returns:
            "embedding" as [batch, width] and "patches" as [batch, patches, width], each only if asked for.

        Example:
            >>> encoder.encode([left, right], norms, [None, adapter])["embedding"].shape
            (2, 384)
        """
        if missing := set(outputs) - self.outputs:
            raise EdgeCilError(
                f"the {self.name} export has no {' or '.join(sorted(missing))} output; "
                "to export the model again, run: edge-cil export MODEL"
            )
        passes = [
            Pass(picture, self.no_adapter if adapter is None else adapter)
            for picture, adapter in zip(pictures, adapters, strict=True)
        ]
        if not passes:
            shapes = {"embedding": (0, self.network.embedding_width), "patches": (0, 0, self.network.patch_width)}
            return {name: np.empty(shapes[name], np.float32) for name in outputs}
        parts = list(self._encode(passes, norms, outputs))
        features = {name: np.concatenate([part[name] for part in parts]) for name in outputs}
        if self.bias and "embedding" in features:
            features["embedding"] = self.bias.remove(features["embedding"])
        return features

    @abstractmethod
    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterable[Features]:
        """Return the features of the passes in order, in one or more parts."""

    def prepare_for_batches(self) -> None:  # noqa: B027 (GPU encoders are always ready)
        """Get ready now for a long job in batches. Otherwise a CPU encoder reaches its full speed after a while."""

    def save_memory(self) -> None:  # noqa: B027 (a GPU's batches need no more memory)
        """Give up batches where they need a second copy of the engine."""

    def close(self) -> None:  # noqa: B027 (not every encoder has something to free)
        """Free the engine's memory and threads. Closing twice is harmless."""
