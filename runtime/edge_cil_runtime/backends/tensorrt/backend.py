"""Running an engine. All work goes to one stream and is waited for, so a refit never meets a pass under way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_cil_runtime.backends.base import FLOATS, Backend, EngineFailed, Graph
from edge_cil_runtime.backends.tensorrt.device import open_device
from edge_cil_runtime.backends.tensorrt.engines import load_engine
from edge_cil_runtime.backends.tensorrt.graphs import norm_names
from edge_cil_runtime.backends.tensorrt.library import checked, load_tensorrt, logger
from edge_cil_runtime.backends.uploads import KEPT_ADAPTERS, MAX_BATCH, Uploads
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.threads import batched


class TensorRtBackend(Backend):
    name = "tensorrt"
    _runtime: Any
    _engine: Any
    _context: Any
    _stream: Any
    _host: dict[str, np.ndarray]
    _memory: dict[str, Any]

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.layernorm = graph.export.layernorm
        self._trt, self._device = load_tensorrt(), open_device()
        self._cuda = self._device.cuda
        self._held_norms: np.ndarray | None = None
        self._held_adapters: list[np.ndarray | None] = [None] * MAX_BATCH
        self._batch = 0
        self._known_adapters = Uploads(self._upload_adapter, KEPT_ADAPTERS)
        self._refitter: Any = None
        with self._device.current():
            self._allocate()
            self._load(graph)
            for count in range(MAX_BATCH, 0, -1):  # kernels are loaded at their first use
                self._run([self.no_adapter] * count)

    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        with self._device.current():
            if norms is not self._held_norms:
                self._switch_norms(norms)
            self._send("pixels", pixels)
            chosen = (self.no_adapter if adapter is None else adapter for adapter in adapters)
            return np.concatenate([self._run(batch) for batch in batched(chosen, MAX_BATCH)])

    def close(self) -> None:
        with self._device.current():  # pycuda can free nothing from another thread without it
            self._refitter = self._context = self._engine = self._runtime = None
            self._known_adapters.clear()
            self._host.clear()
            self._memory.clear()
            self._stream = None

    def _allocate(self) -> None:
        """Pinned and device memory for each tensor. Adapters are staged one at a time."""
        size, width, floats = self.network.preprocessing.size, self.network.backbone.width, FLOATS[self.precision]
        tensors = {
            "pixels": ((size, size, 3), np.uint8),
            "norms": ((len(norm_names(self.network)), width), floats),
            "adapter": (self.no_adapter.shape, floats),
            "embedding": ((MAX_BATCH, width), np.float32),
        }
        self._stream = self._device.urgent_stream()
        self._host = {name: self._cuda.pagelocked_empty(shape, kind) for name, (shape, kind) in tensors.items()}
        self._memory = {
            name: self._cuda.mem_alloc(host.nbytes * (MAX_BATCH if name == "adapter" else 1))
            for name, host in self._host.items()
        }
        self._send("pixels", 0)
        self._send("norms", 1)

    def _load(self, graph: Graph) -> None:
        trt = self._trt
        self._runtime = trt.Runtime(logger(trt))
        self._engine = load_engine(trt, self._runtime, graph, self._device.name)
        self._context = checked(trt, self._engine.create_execution_context(), "create an execution context")
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            checked(trt, self._context.set_tensor_address(name, int(self._memory[name])), f"bind {name}")
        if self.layernorm == "refit":
            self._refitter = self._create_refitter()

    def _create_refitter(self) -> Any:
        """It is told once where each weight lies on the GPU. After that, a refit reads whatever is there."""
        trt, rows = self._trt, self._host["norms"]
        checked(trt, self._engine.refittable, "build a refittable engine")
        refitter = trt.Refitter(self._engine, logger(trt))
        refitter.weights_validation = False  # `_switch_norms` does it, on the host
        kind = trt.float16 if self.precision == "fp16" else trt.float32
        for index, name in enumerate(norm_names(self.network)):
            weights = trt.Weights(kind, int(self._memory["norms"]) + index * rows[0].nbytes, rows.shape[1])
            checked(trt, refitter.set_named_weights(name, weights, trt.TensorLocation.DEVICE), f"refit {name}")
        if missing := refitter.get_missing_weights():
            raise EngineFailed(f"TensorRT cannot refit LayerNorm without {', '.join(missing)}")
        return refitter

    def _switch_norms(self, norms: np.ndarray) -> None:
        if not np.abs(norms).max() <= np.finfo(FLOATS[self.precision]).max:
            raise EdgeCilError(f"the LayerNorm values do not fit the tensorrt {self.precision} engine")
        last_good, self._held_norms = self._held_norms, None
        try:
            self._apply_norms(norms)
        except EngineFailed:
            self._stream.synchronize()
            if last_good is not None:  # a failed refit may have been applied in part
                self._apply_norms(last_good)
                self._stream.synchronize()
            raise

    def _apply_norms(self, norms: np.ndarray) -> None:
        self._send("norms", norms)
        if self._refitter is not None:
            checked(self._trt, self._refitter.refit_cuda_engine_async(self._stream.handle), "refit LayerNorm")
        self._held_norms = norms

    def _send(self, name: str, values: np.ndarray | int) -> None:
        self._host[name][:] = values
        self._cuda.memcpy_htod_async(self._memory[name], self._host[name], self._stream)

    def _upload_adapter(self, adapter: np.ndarray) -> Any:
        staged = self._host["adapter"]
        staged[:] = adapter
        memory = self._cuda.mem_alloc(staged.nbytes)
        self._cuda.memcpy_htod_async(memory, staged, self._stream)
        self._stream.synchronize()  # the next adapter is staged in the same place
        return memory

    def _run(self, adapters: Sequence[np.ndarray]) -> np.ndarray:
        trt, cuda, stream, size = self._trt, self._cuda, self._stream, self._host["adapter"].nbytes
        results = self._host["embedding"][: len(adapters)]
        try:
            for slot, adapter in enumerate(adapters):
                if self._held_adapters[slot] is not adapter:
                    place = int(self._memory["adapter"]) + slot * size
                    cuda.memcpy_dtod_async(place, self._known_adapters[adapter], size, stream)
                    self._held_adapters[slot] = adapter
            if self._batch != len(adapters):
                shape = (len(adapters), *self.no_adapter.shape)
                checked(trt, self._context.set_input_shape("adapter", shape), "set the batch's size")
                self._batch = len(adapters)
            checked(trt, self._context.execute_async_v3(stream.handle), "run the engine")
            cuda.memcpy_dtoh_async(results, self._memory["embedding"], stream)
        finally:
            stream.synchronize()
        return np.array(results)
