"""Backends `tensorrt` and `dla`, on TensorRT's Python API from 8.5 to 11."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.protocol import BuildJob, Calibration, Case
from pytest_infer.backends.tensorrt import placement
from pytest_infer.backends.tensorrt.build import Compiled, CompileRequest, build_engine, calibration_cache
from pytest_infer.backends.tensorrt.cuda import CudaStream
from pytest_infer.backends.tensorrt.engine import TrtEngine, deserialise, import_tensorrt
from pytest_infer.backends.tensorrt.options import OnDla, OnGpu
from pytest_infer.backends.tensorrt.prebuilt import Inspected, does_not_load, shape_for
from pytest_infer.errors import EngineError, InputError, Unavailable, Unsupported
from pytest_infer.models.calibrators import PERCENTILE


class _ApiBackend:
    """Builds and loads engines through TensorRT's Python bindings."""

    device_kind: str

    def devices(self) -> Sequence[str]:
        trt, logger = import_tensorrt()
        # The driver is asked first, since TensorRT may abort where there is no GPU.
        gpus = drivers.CUDA.devices()
        if self.device_kind != "dla":
            return gpus
        # With no core, TensorRT would silently build the whole network for the GPU.
        if not (cores := trt.Runtime(logger).num_DLA_cores):
            raise Unavailable(
                f"TensorRT {trt.__version__} finds no DLA core. It needs a Xavier or Orin module that has "
                "one, and a TensorRT that supports it: 8.5 to 10.7, which JetPack 5 and 6 have, or from "
                "11.4.1 on, with JetPack 7.2.2 or later on an AGX Orin."
            )
        return [str(core) for core in range(cores)]

    def _gpu_and_core(self, case: Case) -> tuple[int, int | None]:
        return (0, int(case.device)) if self.device_kind == "dla" else (int(case.device), None)

    def build(self, job: BuildJob) -> Path:
        gpu, core = self._gpu_and_core(job.case)
        with closing(CudaStream(gpu)) as stream:
            return build_engine(
                job,
                partial(_compile, job, stream, core),
                partial(_calibration, job),
                partial(_inspect, job, core, drivers.CUDA.name(gpu)),
                tool="tensorrt",
                version=import_tensorrt()[0].__version__,
                device=drivers.CUDA.name(gpu),
                dla=core is not None,
            )

    def load(self, built: Path, case: Case) -> TrtEngine:
        gpu, core = self._gpu_and_core(case)
        describe = partial(
            placement.EngineFacts.read(built).info,
            case,
            device_name=drivers.CUDA.name(gpu) + ("" if core is None else " DLA"),
            power_mode=jetson.power_mode(),
            runtime={"tensorrt": import_tensorrt()[0].__version__, **drivers.CUDA.version()},
        )
        return TrtEngine(built / placement.PLAN_FILE, gpu, core, describe)


class TensorRtBackend(OnGpu, _ApiBackend):
    """Backend `tensorrt`, on a GPU."""


class DlaBackend(OnDla, _ApiBackend):
    """Backend `dla`, on a Jetson's DLA core."""


def _calibration(job: BuildJob) -> Calibration:
    """TensorRT calibrates the static network, so the batches are of the case's size."""
    return job.calibration(onnx_build.declared_inputs(job), job.case.batch)


def _inspect(job: BuildJob, dla_core: int | None, device: str, plan: Path) -> Inspected:
    trt, _ = import_tensorrt()
    try:
        runtime, engine = deserialise(plan, dla_core)
    except InputError:
        raise does_not_load(job.model.name, trt.__version__, device) from None
    inputs = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        declared = list(engine.get_tensor_shape(name))
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT and min(declared, default=0) < 0:
            least, usual, most = map(list, engine.get_tensor_profile_shape(name, 0))
            shape = shape_for(job, name, declared, usual)
            if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
                raise Unsupported(
                    f"{job.model.name} takes {name!r} from {least} to {most}, so it cannot run at {shape}. "
                    "Choose batches= and Model(shapes=) within that."
                )
            inputs.append([name, None, shape])
    inspection = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    del engine, runtime
    return Inspected(placement.layers_of(inspection), {"inputs": inputs})


def _compile(job: BuildJob, stream: CudaStream, dla_core: int | None, request: CompileRequest) -> Compiled:
    trt, logger = import_tensorrt()
    builder = trt.Builder(logger)
    flag = "STRONGLY_TYPED" if request.typed else "EXPLICIT_BATCH"
    known = hasattr(trt.NetworkDefinitionCreationFlag, flag)
    network = builder.create_network(
        1 << int(getattr(trt.NetworkDefinitionCreationFlag, flag)) if known else 0
    )
    parser = trt.OnnxParser(network, logger)
    if dla_core is not None and hasattr(getattr(trt, "OnnxParserFlag", None), "ADJUST_FOR_DLA"):
        parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)
    if not parser.parse_from_file(str(request.model)):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EngineError(f"TensorRT {trt.__version__} cannot read the model: {errors}")
    config = _configure(trt, builder.create_builder_config(), request, dla_core)
    failures: list[BaseException] = []
    if request.calibration:
        # A variable keeps the calibrator alive, which the config does not do in every release.
        # TensorRT's own method is entropy, so only a percentile needs scales from us.
        is_ours = onnx_build.calibrator_of(job).startswith(PERCENTILE)
        scales = calibration_cache(job, trt.__version__).encode() if is_ours else None
        calibrator = _calibrator(trt, stream, network, request.calibration, scales, failures)
        config.int8_calibrator = calibrator
    known_timings = request.timing_cache.read_bytes() if request.timing_cache.exists() else b""
    # TensorRT refuses a cache that it cannot use, and then starts an empty one.
    for content in (known_timings, b""):
        if (timings := config.create_timing_cache(content)) is not None and config.set_timing_cache(
            timings, False
        ):
            break
    plan = builder.build_serialized_network(network, config)
    if failures:
        raise failures[0]
    if plan is None:
        raise EngineError(f"TensorRT {trt.__version__} cannot build an engine for the model.")
    if timings is not None:
        request.timing_cache.write_bytes(bytes(timings.serialize()))
    request.plan.write_bytes(bytes(plan))
    runtime, engine = deserialise(request.plan, dla_core)
    inspection = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    del engine, runtime
    layers = placement.layers_of(inspection)
    return Compiled(layers, *placement.split_by_device(layers))


def _configure(trt: Any, config: Any, request: CompileRequest, dla_core: int | None) -> Any:
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    if request.options.workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, request.options.workspace_mb * 2**20)
    if not request.typed:
        if request.precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
        # A DLA computes some layers of an int8 network in fp16.
        if request.precision == "fp16" or dla_core is not None:
            config.set_flag(trt.BuilderFlag.FP16)
    if dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = dla_core
        # Even reformatting the inputs needs the GPU. Layers that fall back are checked after the build.
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    return config


def _calibrator(
    trt: Any,
    stream: CudaStream,
    network: Any,
    calibration: Calibration,
    scales: bytes | None,
    failures: list[BaseException],
) -> Any:
    """TensorRT takes an exception for the end of the data, so it goes into `failures`."""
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
            try:
                return self._uploaded(names)
            except BaseException as error:
                failures.append(error)
                return None

        def _uploaded(self, names: list[str]) -> list[int] | None:
            if (batch := next(batches, None)) is None:
                return None
            for name in names:
                values = np.ascontiguousarray(batch[name], np.int32 if name in narrowed else None)
                addresses[name] = addresses.get(name) or stream.allocate(values.nbytes)
                stream.upload(values, addresses[name])
                stream.wait()
            return [addresses[name] for name in names]

        def read_calibration_cache(self) -> bytes | None:
            return scales

        def write_calibration_cache(self, cache: object) -> None:
            """Does nothing, because the scales are cached as part of the engine."""

    return Calibrator()
