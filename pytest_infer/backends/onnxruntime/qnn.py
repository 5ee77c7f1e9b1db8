"""Backend `qnn`: Qualcomm's Hexagon NPU through its plugin for ONNX Runtime, or that plugin's simulator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.onnxruntime import plugins
from pytest_infer.backends.onnxruntime.build import is_stored_as_asked, model_for
from pytest_infer.backends.onnxruntime.engine import import_runtime
from pytest_infer.backends.onnxruntime.providers import ProviderBackend
from pytest_infer.backends.protocol import BuildJob, Case, EngineInfo
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models.derive import recipes

_REVISION = 1  # Raise it when a build's content changes.
_STATIC_FILE = "model.onnx"
_CHIP_OPTIONS = ("provider.soc_model", "provider.htp_arch")
# With no chip named, the simulator computes in fp32, which no Hexagon NPU does. This is Snapdragon 8 Gen 3.
_SIMULATED_SOC = "57"


class QnnBackend(ProviderBackend):
    """Fixes a model's shapes, quantises it by Qualcomm's recipe, and has Qualcomm's compiler place it."""

    precisions = ("int8", "fp16")
    device_kind = "qnn"

    def devices(self) -> Sequence[str]:
        self._register()
        return ["0"]

    def build(self, job: BuildJob) -> Path:
        self._check(job.case)
        return _static_model(job)

    def _register(self) -> str:
        ort, package = import_runtime(), import_optional("onnxruntime_qnn", "Qualcomm's plugin", extra="qnn")
        return plugins.register(ort, plugins.QNN_PROVIDER, package.get_library_path())

    def _provider(self, case: Case) -> tuple[str, dict[str, str]]:
        if case.options.keys() & {"provider", "provider_library"}:
            raise InputError("This backend has its own provider. For another, use backend onnxruntime.")
        provider = self._register()
        options = {"offload_graph_io_quantization": "0", "enable_htp_fp16_precision": "1"}
        if plugins.is_simulated(provider) and not case.options.keys() & set(_CHIP_OPTIONS):
            options["soc_model"] = _SIMULATED_SOC
        elif plugins.is_simulated(provider) and "provider.soc_model" not in case.options:
            if case.precision == "fp16":
                raise InputError(
                    "The simulator computes in fp16 only for a chip. Give provider.soc_model too."
                )
            options["enable_htp_fp16_precision"] = "0"
        return provider, options

    def _described(self, info: EngineInfo, case: Case) -> EngineInfo:
        named = [
            f"{key.partition('.')[2]} {case.options[key]}" for key in _CHIP_OPTIONS if key in case.options
        ]
        chip = ", ".join(named)
        if not chip and info.simulated:
            chip = f"soc_model {_SIMULATED_SOC}"
        return replace(
            info,
            precision="fp16" if info.precision == "fp32" else info.precision,
            device_name=f"Hexagon NPU ({chip})" if chip else "Hexagon NPU",
        )


@on_host
def _static_model(job: BuildJob) -> Path:
    from pytest_infer.models.onnx.graph import make_static

    is_stored_as_asked(job)
    # The NPU itself rounds a float model to fp16.
    source = model_for(job, int8=recipes.QNN_INT8) if job.case.precision == "int8" else job.model
    key = {
        "static for qnn": _REVISION,
        "model": job.model_sha256 if source == job.model else str(source),
        "batch": job.case.batch,
        "shapes": dict(job.shapes),
        "batch_axes": dict(job.batch_axes),
    }

    def make(folder: Path) -> None:
        make_static(source, folder / _STATIC_FILE, job.case.batch, job.shapes, job.batch_axes)

    return job.cached(key, make) / _STATIC_FILE
