"""tensorrt, computing with ONNX Runtime. As in the real one, most failures are a False or a None and a log line."""

import enum
import json
import weakref
from functools import cache, lru_cache

import numpy as np
import onnx

from edge_cil_export.simulation import open_session
from tests.doubles import cuda as _cuda

__version__ = "10.3.0"

_faults = set()  # the failures that a test has asked for
_attempts = []  # the LayerNorm mode of each build that was started
_builds = []  # the timing cache that each build started from


def _reset():
    _faults.clear()
    _attempts.clear()
    _builds.clear()


class DataType(enum.Enum):
    FLOAT, HALF = "float32", "float16"


float32, float16 = DataType.FLOAT, DataType.HALF
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 5})  # values vary
BuilderFlag = enum.Enum("BuilderFlag", ["REFIT_INDIVIDUAL"])
MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
TensorLocation = enum.Enum("TensorLocation", ["DEVICE"])


def _kind(element_type):
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def _shape(value):
    return tuple(axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim)


def _call_back(method, *arguments):
    """The bindings discard any exception from a callback, even KeyboardInterrupt (pyCore.cpp)."""
    try:
        return method(*arguments)
    except BaseException:
        return False


def _fail(logger, message, result=None):
    assert logger() is not None, "the logger was freed"
    _call_back(logger().log, ILogger.Severity.ERROR, message)
    return result


class ILogger:
    Severity = enum.IntEnum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})

    def __init__(self):
        self._reference = weakref.ref(self)

    def log(self, severity, msg):
        raise NotImplementedError


class IProgressMonitor:
    def __init__(self):
        self._ready = True

    def phase_start(self, phase_name, parent_phase, num_steps):
        raise NotImplementedError

    def step_complete(self, phase_name, step):
        raise NotImplementedError

    def phase_finish(self, phase_name):
        raise NotImplementedError


class Weights:
    def __init__(self, type, ptr, count):
        assert isinstance(ptr, int) and isinstance(count, int)
        self._kind, self._pointer, self._count = np.dtype(type.value), ptr, count


class ITensor:
    def __new__(cls, value):
        tensor = super().__new__(cls)
        tensor._value = value
        return tensor

    @property
    def name(self):
        return self._value.name

    @property
    def shape(self):
        return _shape(self._value)


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])

    def mark_weights_refittable(self, name):
        known = any(weight.name == name for weight in self._model.graph.initializer)
        self._marked += [name] * known
        return known


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse(self, model):
        try:
            parsed = onnx.load_from_string(model)
            onnx.checker.check_model(parsed, full_check=True)  # which rejects operands of mixed types
        except Exception as error:
            self._errors.append(error)
            return False
        self._network._model, self._network._parser, self._network._marked = parsed, weakref.ref(self), []
        return True

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        assert all(low <= usual <= high for low, usual, high in zip(min, opt, max, strict=True))
        vars(self).setdefault("_shapes", {})[input] = (min, max)


class ITimingCache:
    def serialize(self):
        return memoryview(self._content)


class IBuilderConfig:
    __slots__ = ("_cache", "_flags", "_profiles", "_workspace", "max_aux_streams", "progress_monitor")

    def set_flag(self, flag):
        self._flags.add(BuilderFlag(flag))

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = {MemoryPoolType.WORKSPACE: pool_size}[pool]

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        cache._content = bytes(serialized_timing_cache)
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = weakref.ref(cache)
        return not (cache._content and "timings refused" in _faults)


class Builder:
    def __init__(self, logger):
        _cuda._need_context()
        self._logger = logger._reference

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        config = IBuilderConfig()
        config._flags, config._profiles, config.max_aux_streams = set(), [], -1  # -1 leaves it to TensorRT
        return config

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        _cuda._need_context()
        assert network._parser() is not None, "the parser, which owns the weights, was freed"
        assert config._cache() is not None, "the timing cache was freed"
        assert config._workspace <= 1 << 30 and config.progress_monitor._ready
        dynamic = {value.name for value in network._model.graph.input if -1 in _shape(value)}
        if not config._profiles or set(config._profiles[0]) != dynamic:
            return _fail(self._logger, "no profile for a dynamic input")
        refittable = network._marked if BuilderFlag.REFIT_INDIVIDUAL in config._flags else []
        _attempts.append("refit" if refittable else "input")
        if "no build" in _faults or (refittable and "no refittable build" in _faults):
            return _fail(self._logger, "Error Code 10: could not find\nany implementation")
        monitor = config.progress_monitor
        _call_back(monitor.phase_start, "Building engine", None, 1)
        _call_back(self._logger().log, ILogger.Severity.WARNING, "timing the tactics")
        go_on = _call_back(monitor.step_complete, "Building engine", 0)
        _call_back(monitor.phase_finish, "Building engine")
        if not go_on:
            return _fail(self._logger, "the build was cancelled")
        _builds.append(config._cache()._content)
        config._cache()._content += b"timed;"
        header = json.dumps(
            [[__version__, _cuda._machine["name"]], refittable, config._profiles[0], config.max_aux_streams]
        )
        return memoryview(header.encode() + b"\n" + network._model.SerializeToString())


@lru_cache(4)
def _compile(content, refittable):
    """With each refittable weight as an input."""
    model = onnx.load_from_string(content)
    graph, weights = model.graph, {}
    tensors = {one.name: (_kind(one.type.tensor_type.elem_type), _shape(one)) for one in (*graph.input, *graph.output)}
    for weight in [weight for weight in graph.initializer if weight.name in refittable]:
        weights[weight.name] = onnx.numpy_helper.to_array(weight)
        graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        graph.initializer.remove(weight)
    inputs = [one.name for one in graph.input if one.name in tensors]
    session = open_session(model)

    @cache
    def output_shapes(batch):
        feed = {
            one.name: np.zeros(
                [size if isinstance(size, int) else batch for size in one.shape],
                np.uint8 if one.name == "pixels" else np.float32,
            )
            for one in session.get_inputs()
        }
        return {one.name: x.shape for one, x in zip(session.get_outputs(), session.run(None, feed), strict=True)}

    return session, tensors, inputs, output_shapes, weights


class Runtime:
    def __init__(self, logger):
        self._logger = logger._reference

    def deserialize_cuda_engine(self, serialized_engine):
        _cuda._need_context()
        header, content = bytes(serialized_engine).split(b"\n", 1)
        built_for, refittable, profile, aux_streams = json.loads(header)
        assert built_for == [__version__, _cuda._machine["name"]], "this engine is for another TensorRT or GPU"
        if "one engine refused" in _faults:
            _faults.remove("one engine refused")
            return _fail(self._logger, "the engine is not compatible")
        engine = ICudaEngine()
        compiled = _compile(content, tuple(refittable))
        engine._session, engine._tensors, engine._inputs, engine._output_shapes, weights = compiled
        engine._weights, engine._profile, engine._uses_aux_streams = dict(weights), profile, aux_streams != 0
        engine._runtime, engine._logger, engine._streams = weakref.ref(self), self._logger, set()
        return engine


class ICudaEngine:
    @property
    def refittable(self):
        return bool(self._weights)

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return self._tensors[name][1]

    def create_execution_context(self):
        _cuda._need_context()
        context = IExecutionContext()
        context._engine, context._addresses, context._shapes = weakref.ref(self), {}, {}
        return context

    def _enqueue(self, handle, name, work):
        assert self._runtime() is not None, "the runtime was freed before its engine"
        busy = {other for other in self._streams if other in _cuda._streams and _cuda._streams[other]._queue}
        assert busy <= {handle}, "the engine has work queued on another stream"
        self._streams.add(handle)
        _cuda._enqueue(handle, name, work)


class IExecutionContext:
    def set_input_shape(self, name, shape):
        least, most = self._engine()._profile[name]
        if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
            return _fail(self._engine()._logger, "the shape is outside the profile", False)
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        engine = self._engine()
        if name in engine._inputs:
            return self._shapes.get(name, engine._tensors[name][1])
        assert set(self._shapes) == set(engine._profile), "an output's shape is unknown until all inputs have theirs"
        return engine._output_shapes(self._shapes["adapter"][0])[name]

    def set_tensor_address(self, name, memory):
        assert type(memory) is int and memory % 256 == 0, "an address must be an int, aligned to 256 bytes"
        self._addresses[name] = memory
        return name in self._engine()._tensors

    def execute_async_v3(self, stream_handle):
        engine, addresses, shapes = self._engine(), dict(self._addresses), dict(self._shapes)
        assert engine is not None, "the engine was freed before its context"
        if "no execution" in _faults or set(addresses) != set(engine._tensors) or set(shapes) != set(engine._profile):
            return _fail(engine._logger, "Error Code 1: cannot enqueue", False)

        def read(name):
            kind, shape = engine._tensors[name]
            shape = shapes.get(name, shape)
            return _cuda._device_bytes(addresses[name], np.prod(shape) * kind.itemsize).view(kind).reshape(shape)

        def run():
            feed = {**{name: read(name) for name in engine._inputs}, **engine._weights}
            if "blind" in _faults or ("blind in fp16" in _faults and feed["adapter"].dtype == np.float16):
                feed["pixels"] = np.zeros_like(feed["pixels"])
            feed = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in feed.items()}
            for output, result in zip(engine._session.get_outputs(), engine._session.run(None, feed), strict=True):
                content = result.astype(engine._tensors[output.name][0]).reshape(-1).view(np.uint8)
                _cuda._device_bytes(addresses[output.name], len(content))[:] = content

        engine._enqueue(stream_handle, "execute", run)
        return True


class Refitter:
    __slots__ = ("_engine", "_given", "weights_validation")

    def __init__(self, engine, logger):
        _cuda._need_context()
        if not engine.refittable:
            raise TypeError("factory function returned nullptr")
        _cuda._calls["Refitter"] += 1
        self._engine, self._given = engine, {}

    def set_named_weights(self, name, weights, location):
        assert location is TensorLocation.DEVICE
        _cuda._calls["set_named_weights"] += 1  # the real one keeps every argument alive
        built = self._engine._weights.get(name)
        if built is None or (built.dtype, built.size) != (weights._kind, weights._count):
            return _fail(self._engine._logger, f"{name} is unknown, or of another type or count", False)
        self._given[name] = weights
        return True

    def get_missing_weights(self):
        return ["tmp_weight_2"] if "missing weights" in _faults else []

    def refit_cuda_engine_async(self, stream_handle):
        names, succeeds = list(self._given), "one refit fails" not in _faults
        _faults.discard("one refit fails")

        def refit():
            for name in [] if "refits ignored" in _faults else names if succeeds else names[::2]:
                given = self._given[name]
                content = _cuda._device_bytes(given._pointer, given._count * given._kind.itemsize)
                self._engine._weights[name] = content.view(given._kind).copy()

        self._engine._enqueue(stream_handle, "refit", refit)
        return succeeds or _fail(self._engine._logger, "the refit failed part way", False)
