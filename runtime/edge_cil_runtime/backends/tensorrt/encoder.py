"""Running a TensorRT engine. All work goes to one stream and is waited for, so a refit never overlaps a pass."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from edge_cil_runtime.backends.base import FLOATS, Encoder, EngineFailed, Features, Graph, Pass
from edge_cil_runtime.backends.gpu import MAX_BATCH, AdapterCache, adapter_cache_shape
from edge_cil_runtime.backends.tensorrt.device import open_device
from edge_cil_runtime.backends.tensorrt.engines import load_engine
from edge_cil_runtime.backends.tensorrt.graphs import norm_names
from edge_cil_runtime.backends.tensorrt.interrupts import run_interruptibly
from edge_cil_runtime.backends.tensorrt.library import checked, load_tensorrt, logger
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.threads import batched


class TensorRtEncoder(Encoder):
    """The graph takes a batch of adapters, with either a picture for each or one picture for all of them."""

    name = "tensorrt"
    max_batch = MAX_BATCH
    _runtime: Any
    _engine: Any
    _context: Any
    _stream: Any
    _adapter_cache: Any

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.network, graph.export.precision)
        self.layernorm = graph.export.layernorm
        self._trt, self._device = load_tensorrt(), open_device()
        self._cuda = self._device.cuda
        self._host: dict[str, np.ndarray] = {}  # pinned memory, by tensor name
        self._memory: dict[str, Any] = {}  # device memory, by tensor name
        self._output_rows: dict[str, int] = {}
        self._current_norms: np.ndarray | None = None
        self._current_batch_size = 0
        self._refitter: Any = None
        try:
            run_interruptibly(partial(self._start, graph))
        except BaseException:
            self.close()  # a fallback engine will need the memory
            raise

    def close(self) -> None:
        with self._device.current():  # pycuda cannot free memory in a thread that has no context
            self._refitter = self._context = self._engine = self._runtime = self._adapter_cache = None
            self._host.clear()
            self._memory.clear()
            self._stream = None

    def _encode(self, passes: Sequence[Pass], norms: np.ndarray, outputs: Sequence[str]) -> list[Features]:
        with self._device.current():
            if norms is not self._current_norms:
                self._switch_norms(norms)
            return [self._run(batch, outputs) for batch in self._batches(passes)]

    def _batches(self, passes: Sequence[Pass]) -> Iterator[list[Pass]]:
        for _, group in groupby(passes, lambda one: self._batches_pictures or id(one.picture)):
            yield from batched(group, MAX_BATCH)

    def _start(self, graph: Graph, cancelled: threading.Event) -> None:
        with self._device.current():
            self._load(graph, cancelled)
            self._allocate()
            if self.layernorm == "refit" and self.network.backbone.is_tunable:
                self._refitter = self._create_refitter()
            blank = Pass(np.zeros_like(self._host["pixels"][0]), self.no_adapter)
            for count in range(MAX_BATCH, 0, -1):  # CUDA loads kernels at their first use
                self._run([blank] * count, ())

    def _load(self, graph: Graph, cancelled: threading.Event) -> None:
        trt = self._trt
        self._runtime = trt.Runtime(logger(trt))
        self._engine = engine = load_engine(trt, self._runtime, graph, cancelled)
        self._context = checked(trt, engine.create_execution_context(), "create an execution context")
        self._tensors = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.outputs = frozenset(self._tensors) - {"pixels", "norms", "adapter"}
        self._batches_pictures = engine.get_tensor_shape("pixels")[0] == -1

    def _allocate(self) -> None:
        """Allocate all the memory that any frame will need, and bind it to the engine's tensors."""
        cuda = self._cuda
        dtypes: dict[str, type[np.generic]] = {"pixels": np.uint8, "adapter": FLOATS[self.precision]}
        self._stream = self._device.high_priority_stream()
        self._set_batch_size(MAX_BATCH)
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self._tensors}
        shapes["norms"] = self.network.norms_shape  # a refit reads it too
        for name, shape in shapes.items():
            dtype = np.dtype(dtypes.get(name, np.float32))
            self._memory[name] = cuda.mem_alloc(int(np.prod(shape)) * dtype.itemsize)
            host_shape = adapter_cache_shape(self.no_adapter, dtype.itemsize) if name == "adapter" else shape
            self._host[name] = cuda.pagelocked_empty(host_shape, dtype)
        for name in self._tensors:
            checked(self._trt, self._context.set_tensor_address(name, int(self._memory[name])), f"bind {name}")
        self._adapter_cache = AdapterCache(self._host["adapter"])
        self._upload_norms(1)

    def _create_refitter(self) -> Any:
        """Tell a refitter once where each weight is in device memory. Each refit then reads what is there."""
        trt, rows = self._trt, self._host["norms"]
        checked(trt, self._engine.refittable, "build a refittable engine")
        refitter = trt.Refitter(self._engine, logger(trt))
        refitter.weights_validation = False  # `_switch_norms` validates them on the host
        widths = self.network.backbone.norm_widths
        for index, name in enumerate(norm_names(self.network)):
            weights = trt.Weights(trt.float32, int(self._memory["norms"]) + index * rows[0].nbytes, widths[index])
            checked(trt, refitter.set_named_weights(name, weights, trt.TensorLocation.DEVICE), f"refit {name}")
        if missing := refitter.get_missing_weights():
            raise EngineFailed(f"TensorRT cannot refit LayerNorm without {', '.join(missing)}")
        return refitter

    def _switch_norms(self, norms: np.ndarray) -> None:
        if not np.abs(norms).max() <= np.finfo(FLOATS[self.precision]).max:
            raise EdgeCilError(f"the LayerNorm values do not fit the tensorrt {self.precision} engine")
        last_good, self._current_norms = self._current_norms, None
        try:
            self._apply_norms(norms)
        except EngineFailed:
            self._stream.synchronize()
            if last_good is not None:  # a failed refit may have been applied in part
                self._apply_norms(last_good)
                self._stream.synchronize()
            raise

    def _apply_norms(self, norms: np.ndarray) -> None:
        self._upload_norms(norms)
        if self._refitter is not None:
            checked(self._trt, self._refitter.refit_cuda_engine_async(self._stream.handle), "refit LayerNorm")
        self._current_norms = norms

    def _upload_norms(self, values: np.ndarray | int) -> None:
        self._host["norms"][:] = values
        self._cuda.memcpy_htod_async(self._memory["norms"], self._host["norms"], self._stream)

    def _set_batch_size(self, count: int) -> None:
        if count == self._current_batch_size:
            return
        self._current_batch_size = 0
        for name in ("pixels", "adapter") if self._batches_pictures else ("adapter",):
            shape = (count, *tuple(self._engine.get_tensor_shape(name))[1:])
            checked(self._trt, self._context.set_input_shape(name, shape), "set the batch size")
        # An output from before the first adapter has one row for each picture, not for each adapter.
        self._output_rows = {name: self._context.get_tensor_shape(name)[0] for name in self.outputs}
        self._current_batch_size = count

    def _run(self, batch: Sequence[Pass], outputs: Sequence[str]) -> Features:
        cuda, stream, cached = self._cuda, self._stream, self._host["adapter"]
        try:
            self._set_batch_size(len(batch))
            pixels = self._host["pixels"][: len(batch)]
            np.stack([one.picture for one in batch[: len(pixels)]], out=pixels)
            cuda.memcpy_htod_async(self._memory["pixels"], pixels, stream)
            for position, row in self._adapter_cache.uploads([one.adapter for one in batch]):
                address = int(self._memory["adapter"]) + position * cached[row].nbytes
                cuda.memcpy_htod_async(address, cached[row], stream)
            checked(self._trt, self._context.execute_async_v3(stream.handle), "run the engine")
            results = {name: self._host[name][: self._output_rows[name]] for name in outputs}
            for name, result in results.items():
                cuda.memcpy_dtoh_async(result, self._memory[name], stream)
        finally:
            stream.synchronize()
        return {name: np.repeat(result, len(batch) // len(result), axis=0) for name, result in results.items()}
