"""The network itself, in torch: eager, as the reference that every export is checked against, and as CUDA graphs."""

import copy
import logging
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from edge_cil_runtime.backends.base import Backend
from edge_cil_runtime.backends.proof import TOLERANCE
from edge_cil_runtime.backends.uploads import KEPT_ADAPTERS, KEPT_NORMS, MAX_BATCH, Uploads
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network import load_vit
from edge_cil_runtime.network.vit import ViT
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.threads import batched

log = logging.getLogger("edge_cil")

WARM_UP_PASSES = 3  # libraries choose kernels and allocate on their first calls, which a capture forbids

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, vit: ViT) -> None:
        super().__init__(vit.network, "fp32")
        self.vit = vit

    @torch.inference_mode()
    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        return np.concatenate([self._run(pixels, norms, batch) for batch in _batches(adapters)])

    def _run(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray]) -> np.ndarray:
        return _eager(self.vit, pixels, norms, adapters)


class CudaGraphBackend(TorchBackend):
    """Replays each pass as one launch, in FP16. Every graph is captured here, so that no frame pays for one."""

    def __init__(self, vit: ViT, norms: np.ndarray) -> None:
        super().__init__(vit)
        self._captured = copy.deepcopy(vit).half()
        if _agree(self._captured, vit, norms):
            self.precision = "fp16"
        else:
            log.warning("%s does not survive fp16, so torch runs it in fp32", self.network.backbone.name)
            self._captured = vit
        size, like = self.network.preprocessing.size, self._captured.mean
        self._stream = torch.cuda.Stream(priority=-1)  # ahead of the side-path
        self._stream.wait_stream(torch.cuda.current_stream())
        self._staged = torch.zeros(size, size, 3, dtype=torch.uint8, pin_memory=True)
        self._results = torch.zeros(MAX_BATCH, self.network.backbone.width, dtype=torch.float32, pin_memory=True)
        self._known_norms = Uploads(like.new_tensor, KEPT_NORMS)
        self._known_adapters = Uploads(like.new_tensor, KEPT_ADAPTERS)
        self._held: dict[int, np.ndarray] = {}  # what each input holds: the adapters by slot, and the norms at -1
        with _capturing, torch.cuda.stream(self._stream):
            self._pixels = self._staged.to(like.device)
            self._norms = like.new_tensor(norms)
            self._adapters = like.new_zeros(MAX_BATCH, *self.no_adapter.shape)
            pool = torch.cuda.graph_pool_handle()  # shared, since each output is copied away before the next replay
            self._graphs = {count: self._capture(count, pool) for count in reversed(range(MAX_BATCH + 1))}
            self._stream.synchronize()

    def close(self) -> None:
        with _capturing:
            self._graphs.clear()
        self._known_adapters.clear()

    def _capture(self, count: int, pool: tuple[int, int]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The pass through `count` adapters as one batch, and where its output lands."""

        def forward() -> Tensor:
            pictures = self._pixels.expand(max(count, 1), -1, -1, -1)
            return self._captured(pictures, self._norms, self._adapters[:count] if count else None).float()

        for _ in range(WARM_UP_PASSES):
            forward()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, an allocation on the side-path's thread would break the capture.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            output = forward()
        graph.replay()  # the first replay uploads the graph
        return graph, output

    def _run(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray]) -> np.ndarray:
        graph, output = self._graphs[len(adapters)]
        results = self._results[: len(output)]
        self._staged.numpy()[:] = pixels
        with torch.cuda.stream(self._stream):
            self._pixels.copy_(self._staged, non_blocking=True)
            if self._held.get(-1) is not norms:
                self._norms.copy_(self._known_norms[norms])
                self._held[-1] = norms
            for slot, adapter in enumerate(adapters):
                if self._held.get(slot) is not adapter:
                    self._adapters[slot].copy_(self._known_adapters[adapter])
                    self._held[slot] = adapter
            graph.replay()
            results.copy_(output, non_blocking=True)
            self._stream.synchronize()
            embeddings = results.numpy().copy()
            return embeddings if np.isfinite(embeddings).all() else _eager(self.vit, pixels, norms, adapters)


def _batches(adapters: Sequence[np.ndarray | None]) -> Iterator[list[np.ndarray]]:
    """In order. A pass through no adapter is an empty batch."""
    for plain, group in groupby(adapters, lambda adapter: adapter is None):
        if plain:
            yield from ([] for _ in group)
        else:
            yield from batched((adapter for adapter in group if adapter is not None), MAX_BATCH)


def _eager(vit: ViT, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray]) -> np.ndarray:
    tensor = vit.mean.new_tensor
    pictures = tensor(np.ascontiguousarray(pixels)).expand(max(len(adapters), 1), -1, -1, -1)
    return vit(pictures, tensor(norms), tensor(np.stack(adapters)) if adapters else None).float().cpu().numpy()


def _agree(narrow: ViT, vit: ViT, norms: np.ndarray) -> bool:
    probes = probe_pictures(vit.network.preprocessing.size)
    found, expected = (np.concatenate([_eager(one, pixels, norms, []) for pixels in probes]) for one in (narrow, vit))
    return bool((np.linalg.norm(found - expected, axis=1) <= TOLERANCE * np.linalg.norm(expected, axis=1)).all())


def open_network(store: Store, network: Network, norms: np.ndarray) -> Backend:
    vit = load_vit(store, network)
    return CudaGraphBackend(vit, norms) if vit.mean.is_cuda else TorchBackend(vit)
