"""A strict double of TensorRT's bindings. A test checks each of its public names against the real ones."""

import ctypes as _ctypes
import enum as _enum
import json as _json
import os as _os
import time as _time
import traceback as _traceback
import weakref as _weakref

import fake_compiler as _compiler
import numpy as _np
import onnx as _onnx

__version__ = _compiler.VERSION
_TYPED = _compiler.RELEASE >= (11,)
_MAX_LOADABLES = 16
_loadables = _weakref.WeakSet()

BuilderFlag = _enum.Enum("BuilderFlag", ["TF32", "GPU_FALLBACK"] + ([] if _TYPED else ["FP16", "INT8"]))
NetworkDefinitionCreationFlag = _enum.IntEnum(
    "NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 0} if _TYPED else {"EXPLICIT_BATCH": 0}
)
DataType = _enum.Enum(
    "DataType",
    {"FLOAT": "float32", "HALF": "float16", "INT32": "int32", "BOOL": "bool"}
    | ({"INT64": "int64"} if _compiler.RELEASE >= (10,) else {}),
)
DeviceType = _enum.Enum("DeviceType", ["GPU", "DLA"])
LayerInformationFormat = _enum.Enum("LayerInformationFormat", ["JSON"])
MemoryPoolType = _enum.Enum("MemoryPoolType", ["WORKSPACE"])
if _compiler.RELEASE >= (11, 4):
    OnnxParserFlag = _enum.Enum("OnnxParserFlag", ["ADJUST_FOR_DLA"])
ProfilingVerbosity = _enum.Enum("ProfilingVerbosity", ["DETAILED"])
TensorIOMode = _enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])


def _device_bytes(address, dtype, shape):
    return _ctypes.string_at(address, int(_np.prod(shape)) * _np.dtype(dtype).itemsize)


class _Strict:
    """Like a compiled class, it takes no attribute that it does not declare."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(name)
        super().__setattr__(name, value)


class Logger(_Strict):
    WARNING = 2

    def __init__(self, min_severity):
        assert min_severity == self.WARNING


def init_libnvinfer_plugins(logger, namespace):
    return isinstance(logger, Logger)


if not _TYPED:

    class IInt8EntropyCalibrator2:
        pass


class ITensor(_Strict):
    name = dtype = None


class INetworkDefinition(_Strict):
    num_inputs = 0

    def get_input(self, index):
        value, tensor = self._model.graph.input[index], ITensor()
        tensor.name, tensor.dtype = value.name, DataType(_compiler.dtype_of(value))
        return tensor


class OnnxParser(_Strict):
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    if _compiler.RELEASE >= (11, 4):

        def set_flag(self, flag):
            self._network._is_adjusted = flag is OnnxParserFlag.ADJUST_FOR_DLA

    def parse_from_file(self, model):
        self._network._model = parsed = _onnx.load(model)
        self._network.num_inputs = len(parsed.graph.input)
        self._errors = [node for node in parsed.graph.node if node.op_type in _compiler.UNKNOWN_OPERATORS]
        self.num_errors = len(self._errors)
        return not self._errors

    def get_error(self, index):
        return f"No importer registered for op: {self._errors[index].op_type}"


class ITimingCache(_Strict):
    def serialize(self):
        return memoryview(_json.dumps(self._kernels).encode())


class IBuilderConfig(_Strict):
    DLA_core = -1
    default_device_type = DeviceType.GPU
    profiling_verbosity = None
    if not _TYPED:
        int8_calibrator = None

    def __init__(self):
        self._flags, self._timings = {BuilderFlag.TF32}, []

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        cache._kernels = _compiler.read_timings(serialized_timing_cache)
        return None if cache._kernels is None else cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache._kernels
        return True

    def set_flag(self, flag):
        self._flags.add(BuilderFlag(flag))

    def clear_flag(self, flag):
        self._flags.discard(BuilderFlag(flag))

    def set_memory_pool_limit(self, pool, pool_size):
        assert pool is MemoryPoolType.WORKSPACE
        assert pool_size >= 2**20


class Builder(_Strict):
    def __init__(self, logger):
        assert isinstance(logger, Logger)

    def create_network(self, flags):
        assert flags == 1, "an ONNX network needs its one flag"
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        flags = {flag.name for flag in config._flags}
        assert "TF32" not in flags, "fp32 would be computed with a short mantissa"
        dla = config.default_device_type is DeviceType.DLA
        assert not dla or 0 <= config.DLA_core < _compiler.DLA_CORES
        assert hasattr(network, "_is_adjusted") == (dla and _compiler.RELEASE >= (11, 4))
        _compiler.time_kernels(network._model, config._timings)
        plan = _compiler.compile_model(
            network._model,
            precision="int8" if "INT8" in flags else "fp16" if "FP16" in flags else "fp32",
            dla=dla,
            fallback="GPU_FALLBACK" in flags,
            peaks=_calibrated(network, config.int8_calibrator) if "INT8" in flags else {},
        )
        return plan and memoryview((b"D" if config.profiling_verbosity else b"-") + plan)


def _next_batch(calibrator, names):
    """The bindings print an exception, and take it for the end of the data."""
    try:
        return calibrator.get_batch(names)
    except Exception:
        _traceback.print_exc()
        return None


def _calibrated(network, calibrator):
    peaks, inputs = {}, network._model.graph.input
    if calibrator is None or calibrator.get_batch_size() != 1:
        return peaks
    if cache := calibrator.read_calibration_cache():
        return _compiler.peaks_in(cache.decode())
    while addresses := _next_batch(calibrator, [value.name for value in inputs]):
        for value, address in zip(inputs, addresses, strict=True):
            data = _np.frombuffer(
                _device_bytes(address, dtype := _compiler.dtype_of(value), _compiler.shape_of(value)), dtype
            )
            peak = float(abs(data.reshape(_compiler.shape_of(value))).max())
            peaks[value.name] = max(peak, peaks.get(value.name, 0))
    calibrator.write_calibration_cache(b"scales")
    return peaks


class Runtime(_Strict):
    DLA_core = -1
    num_DLA_cores = _compiler.DLA_CORES

    def __init__(self, logger):
        assert isinstance(logger, Logger)

    def deserialize_cuda_engine(self, serialized_engine):
        engine = ICudaEngine()
        engine._detailed, engine._plan = serialized_engine[:1] == b"D", _compiler.Plan(serialized_engine[1:])
        engine._runtime = _weakref.ref(self)
        engine._tensors = engine._plan.inputs | engine._plan.outputs
        engine.num_io_tensors = len(engine._tensors)
        if engine._plan.dla:
            assert 0 <= self.DLA_core < self.num_DLA_cores, "the core must be set before deserialising"
            _loadables.add(engine)
        held = len(_loadables) + int(_os.environ.get("FAKE_OTHER_SEGMENTS", 0))
        return engine if engine._plan.version == __version__ and held <= _MAX_LOADABLES else None


class ICudaEngine(_Strict):
    num_io_tensors = 0
    if _compiler.RELEASE >= (10, 1):
        device_memory_size_v2 = 3_000_000
    else:
        device_memory_size = 3_000_000

    def get_tensor_name(self, index):
        return sorted(self._tensors)[index]

    def get_tensor_shape(self, name):
        return self._tensors[name][1]

    def get_tensor_profile_shape(self, name, profile_index):
        return [[batch, *self._tensors[name][1][1:]] for batch in self._plan.batches]

    def get_tensor_dtype(self, name):
        return DataType(self._tensors[name][0])

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._plan.inputs else TensorIOMode.OUTPUT

    def create_engine_inspector(self):
        inspector = EngineInspector()
        inspector._engine = self
        return inspector

    def create_execution_context(self):
        context = IExecutionContext()
        context._engine, context._addresses = self, {}
        return context


class EngineInspector(_Strict):
    def get_engine_information(self, format):
        assert format is LayerInformationFormat.JSON
        return self._engine._plan.inspection(self._engine._detailed)


class IProfiler:
    pass


class IExecutionContext(_Strict):
    profiler = None

    def set_input_shape(self, name, shape):
        return self._engine._plan.set_batch(shape[0])

    def get_tensor_shape(self, name):
        return (self._engine._plan.inputs | self._engine._plan.outputs)[name][1]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        plan, addresses, profiler = self._engine._plan, self._addresses, self.profiler

        @_ctypes.CFUNCTYPE(None, _ctypes.c_void_p)
        def work(_):
            start_s = _time.perf_counter()
            outputs = plan.compute(lambda name: _device_bytes(addresses[name], *plan.inputs[name]))
            for name, values in outputs.items():
                _ctypes.memmove(addresses[name], values.tobytes(), values.nbytes)
            if profiler is not None:
                assert isinstance(profiler, IProfiler)
                for name, ms in plan.layer_times_ms((_time.perf_counter() - start_s) * 1e3).items():
                    profiler.report_layer_time(name, ms)

        self._work = work
        _ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(_ctypes.c_void_p(stream_handle), work, None)
        return self._addresses.keys() == self._engine._tensors.keys() and self._engine._runtime() is not None
