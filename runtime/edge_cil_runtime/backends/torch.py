"""The network in torch: eager, as the reference for every export, and as CUDA graphs on a GPU."""

import copy
import logging
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edge_cil_runtime.backends.base import Encoder, Features, Pass
from edge_cil_runtime.backends.gpu import MAX_BATCH, AdapterCache, adapter_cache_shape
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network import load_backbone
from edge_cil_runtime.network.base import FrozenBackbone
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.threads import batched

log = logging.getLogger("edge_cil")

WARM_UP_PASSES = 3  # libraries choose kernels and allocate on their first calls, which a capture forbids
MAX_FP16_ERROR = 0.1  # as a fraction of an embedding's length

# Torch allows one capture at a time in a process. The garbage collector may close an encoder while this is held.
_capturing = threading.RLock()


class TorchEncoder(Encoder):
    """Runs one picture at a time, because the rounding of torch's matrix products changes with the batch size."""

    name = "torch"
    outputs = frozenset({"embedding", "patches"})

    def __init__(self, backbone: FrozenBackbone) -> None:
        super().__init__(backbone.network, "fp32")
        self.backbone = backbone

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        return (self._run_eager(self.backbone, one, norms, outputs) for one in passes)

    @torch.inference_mode()
    def _run_eager(self, backbone: FrozenBackbone, one: Pass, norms: np.ndarray, outputs: Sequence[str]) -> Features:
        tensor = backbone.mean.new_tensor
        adapter = None if one.adapter is self.no_adapter else tensor(one.adapter[None])
        features = backbone.encode(tensor(np.ascontiguousarray(one.picture)[None]), tensor(norms), adapter, outputs)
        return {name: features[name].float().cpu().numpy() for name in outputs}


class CudaGraphEncoder(TorchEncoder):
    """Replays a whole batch as one launch, in FP16. All graphs are captured up front, so no frame waits for one."""

    max_batch = MAX_BATCH

    def __init__(self, backbone: FrozenBackbone, norms: np.ndarray) -> None:
        super().__init__(backbone)
        self._captured = copy.deepcopy(backbone).half()
        if self._matches_fp32(self._captured, norms):
            self.precision = "fp16"
        else:
            log.warning("%s is inaccurate in fp16, so torch runs it in fp32", self.network.backbone.name)
            self._captured = backbone
        size, like = self.network.preprocessing.size, self._captured.mean
        self._stream = torch.cuda.Stream(priority=-1)  # ahead of adaptation's backward passes
        self._stream.wait_stream(torch.cuda.current_stream())
        self._host_pixels = _pinned((MAX_BATCH, size, size, 3), torch.uint8)
        self._host_norms = _pinned(norms.shape, like.dtype)
        self._host_adapters = _pinned(adapter_cache_shape(self.no_adapter, like.element_size()), like.dtype)
        self._adapter_cache = AdapterCache(self._host_adapters.numpy())
        self._current_norms: np.ndarray | None = None
        with _capturing, torch.cuda.stream(self._stream):
            self._pixels = self._host_pixels.to(like.device)
            self._norms = like.new_tensor(norms)
            self._adapters = like.new_zeros(MAX_BATCH, *self.no_adapter.shape)
            pool = torch.cuda.graph_pool_handle()  # shared, since outputs are copied away before the next replay
            self._graphs = {
                (count, adapted): self._capture(count, adapted, pool)
                for count in range(MAX_BATCH, 0, -1)
                for adapted in (True, False)
            }
            self._stream.synchronize()
        _, largest = self._graphs[MAX_BATCH, True]
        self._host_outputs = {name: _pinned(output.shape, output.dtype) for name, output in largest.items()}

    def close(self) -> None:
        with _capturing:
            self._graphs.clear()

    def _matches_fp32(self, half: FrozenBackbone, norms: np.ndarray) -> bool:
        passes = [Pass(picture, self.no_adapter) for picture in probe_pictures(self.network.preprocessing.size)]
        found, expected = (
            np.concatenate([self._run_eager(backbone, one, norms, ["embedding"])["embedding"] for one in passes])
            for backbone in (half, self.backbone)
        )
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        return bool((errors <= MAX_FP16_ERROR).all())

    def _capture(
        self, count: int, adapted: bool, pool: tuple[int, int]
    ) -> tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]:
        """Return the graph for a batch of `count` pictures, and the tensors that it writes."""

        def forward() -> dict[str, Tensor]:
            adapters = self._adapters[:count] if adapted else None
            features = self._captured.encode(self._pixels[:count], self._norms, adapters, self.outputs)
            return {name: feature.float().contiguous() for name, feature in features.items()}

        for _ in range(WARM_UP_PASSES):
            forward()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, an allocation on adaptation's thread would break the capture.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            features = forward()
        graph.replay()  # the first replay uploads the graph
        return graph, features

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Iterator[Features]:
        for batch in batched(passes, MAX_BATCH):
            with torch.cuda.stream(self._stream):
                replayed = self._replay(batch, norms, outputs)
                parts = [{name: replayed[name][row : row + 1] for name in outputs} for row in range(len(batch))]
                for row, part in enumerate(parts):
                    if not all(np.isfinite(feature).all() for feature in part.values()):  # FP16 overflowed
                        parts[row] = self._run_eager(self.backbone, batch[row], norms, outputs)
            yield from parts

    @torch.inference_mode()
    def _replay(self, batch: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> Features:
        count, adapted = len(batch), any(one.adapter is not self.no_adapter for one in batch)
        graph, features = self._graphs[count, adapted]
        try:
            np.stack([one.picture for one in batch], out=self._host_pixels.numpy()[:count])
            self._pixels[:count].copy_(self._host_pixels[:count], non_blocking=True)
            if norms is not self._current_norms:
                with np.errstate(over="ignore"):
                    self._host_norms.numpy()[:] = norms
                self._norms.copy_(self._host_norms, non_blocking=True)
                self._current_norms = norms
            if adapted:
                for position, row in self._adapter_cache.uploads([one.adapter for one in batch]):
                    self._adapters[position].copy_(self._host_adapters[row], non_blocking=True)
            graph.replay()
            for name in outputs:
                self._host_outputs[name][:count].copy_(features[name], non_blocking=True)
        finally:
            self._stream.synchronize()
        return {name: self._host_outputs[name].numpy()[:count].copy() for name in outputs}


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(tuple(shape), dtype=dtype, pin_memory=True)


def open_network(store: Store, network: Network, norms: np.ndarray) -> Encoder:
    backbone = load_backbone(store, network)
    return CudaGraphEncoder(backbone, norms) if backbone.mean.is_cuda else TorchEncoder(backbone)
