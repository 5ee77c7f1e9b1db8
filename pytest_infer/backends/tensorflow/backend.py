"""Backends `tensorflow` and `tensorflow-gpu`: a SavedModel on the CPU, or on a GPU or DCU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_infer.backends import drivers, jetson, stored_precision
from pytest_infer.backends.protocol import BuildJob, Case, EngineInfo
from pytest_infer.backends.tensorflow import graph
from pytest_infer.backends.tensorflow.engine import TfEngine, TfOptions, import_runtime
from pytest_infer.errors import InputError, Unavailable, Unsupported

_REWRITERS = {"fp16": "auto_mixed_precision", "bf16": "auto_mixed_precision_onednn_bfloat16"}
_CPU_NEEDS = {"fp16": "AMX-FP16", "bf16": "AVX-512"}


class SavedModelBackend:
    """The base of the backends that take a SavedModel. Its build only checks the model."""

    precisions: Sequence[str]
    reference: tuple[str, str, Mapping[str, Any]] = ("tensorflow", "fp32", {})

    def devices(self) -> Sequence[str]:
        import_runtime()
        return ()

    def build(self, job: BuildJob) -> Path:
        model = self._read(job.model, job.case)
        if model.engines:
            raise InputError(
                f"{job.model} holds TensorRT engines, so only backend tftrt runs it, on a GPU. "
                "Give the model as it was before its conversion."
            )
        stored_precision.must_derive(job, graph.precision_of(model.operators), self.precisions)
        return job.model

    def _read(self, folder: Path, case: Case) -> graph.SavedModel:
        options = TfOptions.parse(case.options)
        import_runtime()
        return graph.read(folder, options.signature)

    def _info(self, model: graph.SavedModel, case: Case) -> EngineInfo:
        return EngineInfo(
            device=case.device,
            precision=graph.precision_of(model.operators),
            inputs=model.inputs,
            coverage=1.0,
            runtime={"tensorflow": import_runtime().__version__},
        )


class TensorFlowBackend(SavedModelBackend):
    """Runs a SavedModel on the CPU. TensorFlow's optimiser lowers the precision when the model loads."""

    precisions = ("fp32", "bf16", "fp16")
    device_kind = "cpu"

    def load(self, built: Path, case: Case) -> TfEngine:
        model = self._read(built, case)
        info = self._info(model, case)
        rewriter = _rewriter(info, case)
        engine = TfEngine(model, case, on_gpu=False, rewriter=rewriter)
        if rewriter:
            info = replace(info, precision=graph.precision_of(engine.trial(case.batch)))
            if info.precision != case.precision:
                engine.close()
                raise Unsupported(
                    f"TensorFlow does not lower this model to {case.precision} on this CPU. That needs "
                    f"{_CPU_NEEDS[case.precision]} and oneDNN (TF_ENABLE_ONEDNN_OPTS=1), or a model saved "
                    f"in {case.precision}, given in variants."
                )
        engine.info = info
        return engine


class TensorFlowGpuBackend(SavedModelBackend):
    """Runs a SavedModel on a GPU or a DCU, and reports the operators that stay on the CPU."""

    precisions: Sequence[str] = ("fp32", "fp16")
    emulator = "pytest_infer.backends.tensorflow.backend:TensorFlowEmulator"
    device_files = Path("/dev")

    def __init__(self) -> None:
        # Devices are leased by kind before TensorFlow is imported, so the kind is read from /dev.
        on_dcu = (self.device_files / "kfd").exists() and not (self.device_files / "nvidiactl").exists()
        self.device_kind = "dcu" if on_dcu else "gpu"
        self.visibility_variables: Sequence[str] = (
            ("HIP_VISIBLE_DEVICES|CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
            if on_dcu
            else ("CUDA_VISIBLE_DEVICES",)
        )

    def devices(self) -> Sequence[str]:
        tf = import_runtime()
        if found := tf.config.list_physical_devices("GPU"):
            return [str(index) for index in range(len(found))]
        built = tf.sysconfig.get_build_info()
        if built.get("is_cuda_build") or built.get("is_rocm_build"):
            raise Unavailable(
                f"TensorFlow {tf.__version__} finds no GPU. Check the driver, its CUDA or ROCm libraries, "
                "and the visible-device variables."
            )
        raise Unavailable(
            f"TensorFlow {tf.__version__} is built for the CPU alone. Install tensorflow[and-cuda], "
            "tensorflow-rocm, or Hygon's build for a DCU."
        )

    def load(self, built: Path, case: Case) -> TfEngine:
        model = self._read(built, case)
        info = self._info(model, case)
        engine = TfEngine(model, case, on_gpu=True, rewriter=_rewriter(info, case))
        ran = engine.trial(case.batch)
        placed = [(each, each.device.upper().endswith(f"GPU:{case.device}")) for each in ran]
        coverage, fallbacks = graph.placement(placed, "on the CPU")
        engine.info = replace(
            info,
            device=case.device if coverage else "cpu",
            precision=graph.precision_of(ran),
            coverage=coverage,
            fallbacks=fallbacks,
        )
        return engine

    def _info(self, model: graph.SavedModel, case: Case) -> EngineInfo:
        tf, info = import_runtime(), super()._info(model, case)
        gpu = tf.config.list_physical_devices("GPU")[int(case.device)]
        runtime = dict(info.runtime)
        with suppress(Unavailable):
            runtime |= (drivers.HIP if self.device_kind == "dcu" else drivers.CUDA).version()
        name = tf.config.experimental.get_device_details(gpu).get("device_name")
        return replace(info, device_name=name, power_mode=jetson.power_mode(), runtime=runtime)


class TensorFlowEmulator(SavedModelBackend):
    """Stands in for an absent GPU, with TensorFlow's own emulation of mixed precision on the CPU."""

    precisions = ("fp32", "fp16")
    device_kind = "cpu"

    def build(self, job: BuildJob) -> Path:
        if job.case.precision not in self.precisions:
            raise Unsupported(f"{job.case.precision} cannot be emulated for a SavedModel; it needs the GPU.")
        return super().build(job)

    def load(self, built: Path, case: Case) -> TfEngine:
        model = self._read(built, case)
        info = self._info(model, case)
        rewriter = _rewriter(info, case) and "auto_mixed_precision_cpu"
        engine = TfEngine(model, case, on_gpu=False, rewriter=rewriter)
        if rewriter and graph.rounds_to_fp16(engine.trial(case.batch)):
            info = replace(info, precision="fp16")
        note = "emulation checks the precision alone, and not which layers the device supports"
        engine.info = replace(info, coverage=None, notes=[note])
        return engine


def _rewriter(stored: EngineInfo, case: Case) -> str | None:
    return _REWRITERS.get(case.precision) if stored.precision == "fp32" else None
