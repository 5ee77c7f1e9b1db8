"""Backends `tensorrt` and `dla`, on TensorRT's Python API from 8.5 to 11."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends import drivers
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.onnxruntime.engine import CPU_PROVIDER, SessionSettings, inputs_of, open_session
from pytest_infer.backends.protocol import BuildJob, Calibration, Case
from pytest_infer.backends.tensorrt import build as trt_build
from pytest_infer.backends.tensorrt import placement
from pytest_infer.backends.tensorrt.build import Compiled, Order
from pytest_infer.backends.tensorrt.cuda import Stream, import_cuda
from pytest_infer.backends.tensorrt.engine import TrtEngine, deserialise, import_tensorrt
from pytest_infer.backends.tensorrt.options import OnDla, OnGpu
from pytest_infer.errors import EngineError, Unavailable


class _ApiBackend:
    device_kind: str

    def devices(self) -> Sequence[str]:
        trt, logger = import_tensorrt()
        # The driver is asked first, since TensorRT may abort where there is no GPU.
        gpus = drivers.CUDA.devices()
        import_cuda()
        if self.device_kind != "dla":
            return gpus
        # With no core, TensorRT would build the whole network for the GPU without a word.
        if not (cores := trt.Runtime(logger).num_DLA_cores):
            raise Unavailable(
                f"TensorRT {trt.__version__} finds no DLA core. It needs a Xavier or Orin module that has "
                "one, and the TensorRT of its JetPack."
            )
        return [str(core) for core in range(cores)]

    def _gpu_and_core(self, case: Case) -> tuple[int, int | None]:
        return (0, int(case.device)) if self.device_kind == "dla" else (int(case.device), None)

    def build(self, job: BuildJob) -> Path:
        gpu, core = self._gpu_and_core(job.case)
        with closing(Stream(gpu)) as stream:
            return trt_build.build(
                job,
                partial(_compile, stream, core),
                partial(_calibration, job),
                tool="tensorrt",
                version=import_tensorrt()[0].__version__,
                device=drivers.CUDA.name(gpu),
                dla=core is not None,
            )

    def load(self, built: Path, case: Case) -> TrtEngine:
        gpu, core = self._gpu_and_core(case)
        describe = partial(
            placement.Facts.read(built).info,
            case,
            device_name=drivers.CUDA.name(gpu) + ("" if core is None else " DLA"),
            power_mode=drivers.power_mode(),
            runtime={"tensorrt": import_tensorrt()[0].__version__, **drivers.CUDA.version()},
        )
        return TrtEngine(built / placement.PLAN_FILE, gpu, core, describe)


class TensorRtBackend(OnGpu, _ApiBackend):
    pass


class DlaBackend(OnDla, _ApiBackend):
    pass


def _calibration(job: BuildJob) -> Calibration:
    """TensorRT calibrates the static network, so the batches are of the case's size."""
    onnx_build.outline_of(job.model)
    session = open_session(job.model, CPU_PROVIDER, 1, SessionSettings(graph_optimization="disable"))
    return job.calibration(inputs_of(session), job.case.batch)


def _compile(stream: Stream, dla_core: int | None, order: Order) -> Compiled:
    trt, logger = import_tensorrt()
    builder = trt.Builder(logger)
    flag = "STRONGLY_TYPED" if order.typed else "EXPLICIT_BATCH"
    known = hasattr(trt.NetworkDefinitionCreationFlag, flag)
    network = builder.create_network(
        1 << int(getattr(trt.NetworkDefinitionCreationFlag, flag)) if known else 0
    )
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(order.model)):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EngineError(f"TensorRT {trt.__version__} cannot read the model: {errors}")
    config = _configure(trt, builder.create_builder_config(), order, dla_core)
    if order.calibration:
        # Kept in a variable too: the config does not keep its calibrator alive in every release.
        calibrator = _calibrator(trt, stream, network, order.calibration)
        config.int8_calibrator = calibrator
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EngineError(f"TensorRT {trt.__version__} cannot build an engine for the model.")
    order.plan.write_bytes(bytes(plan))
    runtime, engine = deserialise(order.plan, dla_core)
    inspection = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    del engine, runtime
    layers = placement.layers_of(inspection)
    return Compiled(layers, *placement.split_by_device(layers))


def _configure(trt: Any, config: Any, order: Order, dla_core: int | None) -> Any:
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    if order.options.workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, order.options.workspace_mb * 2**20)
    if not order.typed:
        if order.precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
        # A DLA computes some layers of an int8 network in fp16.
        if order.precision == "fp16" or dla_core is not None:
            config.set_flag(trt.BuilderFlag.FP16)
    if dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = dla_core
        # Always on, since even reformatting the inputs needs it. Layers that fall back are judged afterwards.
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    return config


def _calibrator(trt: Any, stream: Stream, network: Any, calibration: Calibration) -> Any:
    import numpy as np

    batches = iter(calibration.batches())
    addresses: dict[str, int] = {}
    # Before version 10, TensorRT narrows 64-bit inputs.
    narrowed = {
        tensor.name
        for tensor in map(network.get_input, range(network.num_inputs))
        if tensor.dtype.name == "INT32"
    }

    class Calibrator(trt.IInt8EntropyCalibrator2):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            # The network's own first axis holds the batch.
            return 1

        def get_batch(self, names: list[str]) -> list[int] | None:
            if (batch := next(batches, None)) is None:
                return None
            for name in names:
                values = np.ascontiguousarray(batch[name], np.int32 if name in narrowed else None)
                addresses[name] = addresses.get(name) or stream.allocate(values.nbytes)
                stream.upload(values, addresses[name])
                stream.wait()
            return [addresses[name] for name in names]

        def read_calibration_cache(self) -> None:
            return None

        def write_calibration_cache(self, cache: object) -> None:
            """The engine is cached, and its scales with it."""

    return Calibrator()
