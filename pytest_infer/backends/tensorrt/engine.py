"""A deserialised TensorRT engine, and the calls on it."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from pytest_infer.backends.protocol import Arrays, EngineInfo, Tensor
from pytest_infer.backends.tensorrt.cuda import CudaStream
from pytest_infer.backends.tensorrt.placement import EngineFacts
from pytest_infer.errors import EngineError, InputError, Unavailable
from pytest_infer.extras import import_optional
from pytest_infer.results.layers import Layer

_OLDEST = (8, 5)
_LOADABLES = (
    " A DLA core also holds only 16 segments, of all its engines together, and a pair or concurrency= loads "
    "several engines."
)
# trt.nptype uses names that numpy has dropped.
_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


@cache
def import_tensorrt() -> tuple[Any, Any]:
    """The module, and the one logger that a process may have."""
    trt = import_optional(
        "tensorrt",
        "TensorRT",
        advice="On a Jetson, make the venv with --system-site-packages; elsewhere, pip install tensorrt. "
        "If libnvdla_compiler.so is what is missing, install the package nvidia-l4t-dla-compiler. "
        "Backends trtexec and trtexec-dla need no bindings.",
    )
    if tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise Unavailable(
            f"TensorRT {trt.__version__} is older than 8.5. Use backend trtexec or trtexec-dla."
        )
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    return trt, logger


def deserialise(plan: Path, dla_core: int | None) -> tuple[Any, Any]:
    """The runtime, which must outlive the engine, and the engine."""
    trt, logger = import_tensorrt()
    runtime = trt.Runtime(logger)
    if dla_core is not None:
        runtime.DLA_core = dla_core
    engine = runtime.deserialize_cuda_engine(plan.read_bytes())
    if engine is None:
        raise InputError(
            f"TensorRT {trt.__version__} cannot load the engine {plan}. An engine needs the version and the "
            f"kind of device that built it, and free memory there.{'' if dla_core is None else _LOADABLES}"
        )
    return runtime, engine


class TrtEngine:
    """An engine on a GPU or a DLA core, with device memory for its inputs and outputs."""

    def __init__(
        self, plan: Path, gpu: int, dla_core: int | None, describe: Callable[..., EngineInfo]
    ) -> None:
        import numpy as np

        trt, _ = import_tensorrt()
        self._folder = plan.parent
        self._stream = CudaStream(gpu)
        self._runtime, self._engine = deserialise(plan, dla_core)
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise EngineError(
                "TensorRT cannot make a context for the engine. The device may be out of memory."
                + ("" if dla_core is None else _LOADABLES)
            )
        for name, _, shape in EngineFacts.read(self._folder).tensors.get("inputs", ()):
            if min(self._engine.get_tensor_shape(name), default=0) < 0:
                self._context.set_input_shape(name, shape)
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, tuple[int, Any]] = {}
        tensors = []
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            shape, kind = (
                tuple(self._context.get_tensor_shape(name)),
                self._engine.get_tensor_dtype(name).name,
            )
            if kind not in _NUMPY_NAMES or min(shape, default=0) < 0:
                raise InputError(
                    f"{name!r} is {kind} {list(shape)} in the engine. Export the model with inputs and "
                    "outputs of numpy's types, whose shapes do not depend on the data."
                )
            buffer = np.empty(shape, _NUMPY_NAMES[kind])
            address = self._stream.allocate(buffer.nbytes)
            self._context.set_tensor_address(name, address)
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._inputs[name] = address
                tensors.append(Tensor(name, buffer.dtype.name, shape))
            else:
                self._outputs[name] = (address, buffer)
        self.info = describe(inputs=tensors)
        self._compute_ms = self._enqueue_ms = 0.0
        self._plan_bytes = plan.stat().st_size

    def bind(self, inputs: Arrays) -> Callable[[], None]:
        uploads = [(inputs[name].copy(order="C"), address) for name, address in self._inputs.items()]
        return partial(self._call, uploads)

    def _call(self, uploads: list[tuple[Any, int]]) -> None:
        stream = self._stream
        for values, address in uploads:
            stream.upload(values, address)
        stream.mark(0)
        start_ns = perf_counter_ns()
        if not self._context.execute_async_v3(stream.handle):
            raise EngineError("TensorRT could not start the engine.")
        self._enqueue_ms += (perf_counter_ns() - start_ns) / 1e6
        stream.mark(1)
        for address, buffer in self._outputs.values():
            stream.download(address, buffer)
        stream.wait()
        self._compute_ms += stream.marked_ms()

    def run(self, inputs: Arrays) -> Arrays:
        self.bind(inputs)()
        return {name: buffer.copy() for name, (_, buffer) in self._outputs.items()}

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        """The profiler stays attached, so this engine is not fit for timing afterwards."""
        trt, _ = import_tensorrt()
        times_ms: defaultdict[str, list[float]] = defaultdict(list)

        class Profiler(trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times_ms[layer_name].append(ms)

        self._context.profiler = self._profiler = Profiler()
        call = self.bind(inputs)
        for _ in range(calls):
            call()
        return EngineFacts.read(self._folder).profile(
            (name, statistics.median(each)) for name, each in times_ms.items()
        )

    def peak_device_mb(self) -> float:
        """By TensorRT's own accounts, since the driver counts for the whole device or, on a Jetson, board."""
        engine = self._engine
        scratch_bytes = (
            engine.device_memory_size_v2
            if hasattr(engine, "device_memory_size_v2")
            else engine.device_memory_size
        )
        return float(self._plan_bytes + scratch_bytes + self._stream.allocated_bytes) / 1e6

    def totals_ms(self) -> dict[str, float]:
        return {"compute": self._compute_ms, "enqueue": self._enqueue_ms}

    def close(self) -> None:
        # TensorRT needs this order. It cannot wait for garbage collection: a DLA core holds only 16 engines.
        del self._context, self._engine, self._runtime
        self._stream.close()
