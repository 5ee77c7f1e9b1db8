"""Backends `cuda`, `dcu` and `onnxruntime`: ONNX Runtime on a provider other than the CPU's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_infer import settings
from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.onnxruntime import plugins
from pytest_infer.backends.onnxruntime.build import runnable_for, runnable_outline
from pytest_infer.backends.onnxruntime.cpu import computes_in_fp32
from pytest_infer.backends.onnxruntime.engine import (
    CPU_PROVIDER,
    SESSION_PARSERS,
    OrtEngine,
    ProfilingOrtEngine,
    SessionSettings,
    import_runtime,
    inputs_of,
    left_out_notes,
    open_session,
    outputs_of,
)
from pytest_infer.backends.onnxruntime.ort_format import is_ort_format
from pytest_infer.backends.options import Parsers, parse_options, with_prefix
from pytest_infer.backends.protocol import BuildJob, Case, EngineInfo
from pytest_infer.errors import EngineError, InputError, Unavailable, suggest
from pytest_infer.results.layers import listed_fallbacks

_PROVIDER_PREFIX = "provider."
_KINDS = {"cuda": "gpu", "tensorrt": "gpu", "rocm": "dcu", "migraphx": "dcu", "qnn": "qnn"}
_GPU_BUILDS = ("gpu", "rocm", "migraphx", "directml", "openvino")
_PARSERS: Parsers = {
    **SESSION_PARSERS,
    "provider": str,
    "provider_library": lambda value: str(Path(str(value)).expanduser().absolute()),
    "cpu_fallback": settings.switch,
    f"{_PROVIDER_PREFIX}*": lambda value: str(int(value) if isinstance(value, bool) else value),
}


class ProviderBackend:
    """Runs ONNX models on whichever execution provider the option `provider` names."""

    precisions: Sequence[str] = ("fp32", "fp16", "int8")
    device_kind = "provider"

    def devices(self) -> Sequence[str]:
        import_runtime()
        return ["0"]

    def shared_resource(self, options: Mapping[str, Any]) -> str | None:
        """The provider's GPU, if it uses one, so that other backends are kept off it."""
        kind = _KINDS.get(plugins.short_name(str(options.get("provider", ""))))
        return f"{kind}:{options.get('provider.device_id', 0)}" if kind and self.device_kind != kind else None

    def build(self, job: BuildJob) -> Path:
        self._check(job.case)
        return runnable_for(job)

    def load(self, built: Path, case: Case) -> OrtEngine:
        provider, own = self._provider(case)
        own |= with_prefix(_parsed(case.options), _PROVIDER_PREFIX)
        runtime = {"onnxruntime": import_runtime().__version__}
        if plugins.devices_of(provider) and (package := plugins.package_of(provider)):
            runtime[plugins.short_name(provider)] = str(getattr(package, "__version__", "unknown"))
            if provider == plugins.QNN_PROVIDER and not own.keys() & {"backend_path", "backend_type"}:
                own["backend_path"] = package.get_qnn_htp_path()
        chosen = _session_settings(case.options)
        reopen = partial(open_session, built, provider, case.threads, chosen, own)
        session = reopen()
        outline = runnable_outline(built)
        precision = outline.precision_for(case.precision)
        in_fp32 = provider == CPU_PROVIDER and computes_in_fp32(precision, outline, chosen)
        info = EngineInfo(
            device=case.device,
            device_name=provider,
            precision=precision,
            computed_in="fp32" if in_fp32 else None,
            inputs=inputs_of(session),
            outputs=outputs_of(session) if is_ort_format(built) else None,
            runtime=runtime,
            notes=left_out_notes(session),
            quantised_share=outline.quantised_share(case.precision),
            simulated=plugins.is_simulated(provider),
        )
        return ProfilingOrtEngine(session, self._described(_placed(info, session, provider), case), reopen)

    def _check(self, case: Case) -> None:
        """Checks the options, so that a mistyped one does not wait for a build."""
        _session_settings(case.options)
        self._provider(case)

    def _provider(self, case: Case) -> tuple[str, dict[str, str]]:
        ort, name = import_runtime(), str(case.options.get("provider", ""))
        if not name:
            raise InputError(
                "Backend onnxruntime needs a provider: --infer-option=provider=QNNExecutionProvider."
            )
        index = int(chosen) if (chosen := str(case.options.get("provider.device_id"))).isdecimal() else 0
        if library := _parsed(case.options).get("provider_library"):
            return plugins.register(ort, name, library, index), {}
        if package := plugins.package_of(name):
            return plugins.register(ort, package.get_ep_name(), package.get_library_path(), index), {}
        known = {*ort.get_all_providers(), *ort.get_available_providers()}
        wanted = plugins.short_name(name) + "executionprovider"
        if not (matches := [provider for provider in known if provider.lower() == wanted]):
            raise InputError(
                f"ONNX Runtime has no provider {name!r}. {suggest(wanted, known)} "
                "For a plugin, give its library with the option provider_library."
            )
        if matches == [plugins.QNN_PROVIDER] and matches[0] not in ort.get_available_providers():
            raise Unavailable("Qualcomm's plugin is not installed. Run `pip install 'pytest-infer[qnn]'`.")
        return _installed(matches, "the build of ONNX Runtime that has it"), {}

    def _described(self, info: EngineInfo, case: Case) -> EngineInfo:
        unread = f"{info.precision} is the model's precision; the provider does not say what it computes in"
        return info if info.computed_in else replace(info, notes=[*info.notes, unread])


class _GpuBackend(ProviderBackend):
    """A backend with a fixed provider, whose devices are the GPUs that a driver lists."""

    # These providers run a quantised model's layers in float, or on the CPU.
    precisions = ("fp32", "fp16")
    _driver: drivers.Driver
    _providers: Sequence[str]
    _package: str

    def devices(self) -> Sequence[str]:
        found = self._driver.devices()
        self._own_provider(found[0])
        return found

    def _own_provider(self, device: str) -> tuple[str, dict[str, str]]:
        return _installed(self._providers, self._package), {"device_id": device}

    def _provider(self, case: Case) -> tuple[str, dict[str, str]]:
        if case.options.keys() & {"provider", "provider_library"}:
            raise InputError("This backend has its own provider. For another, use backend onnxruntime.")
        return self._own_provider(case.device)

    def _described(self, info: EngineInfo, case: Case) -> EngineInfo:
        return replace(
            info,
            device_name=f"{self._driver.name(int(case.device))} ({info.device_name})",
            power_mode=jetson.power_mode(),
            runtime={**info.runtime, **self._driver.version()},
        )


class CudaBackend(_GpuBackend):
    """Runs ONNX models on NVIDIA GPUs."""

    device_kind = "gpu"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    _driver = drivers.CUDA
    _providers = ("CUDAExecutionProvider",)

    @property
    def _package(self) -> str:  # type: ignore[override]
        return (
            "NVIDIA's onnxruntime-gpu for your JetPack, which PyPI lacks"
            if jetson.module()
            else "onnxruntime-gpu"
        )

    def _provider(self, case: Case) -> tuple[str, dict[str, str]]:
        provider, options = super()._provider(case)
        # By default, the provider computes fp32 convolutions with a 10-bit mantissa.
        return provider, {**options, "use_tf32": "0"}


class DcuBackend(_GpuBackend):
    """Runs ONNX models on Hygon DCUs and AMD GPUs."""

    device_kind = "dcu"
    visibility_variables = ("HIP_VISIBLE_DEVICES|CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    _driver = drivers.HIP
    _providers = ("MIGraphXExecutionProvider", "ROCMExecutionProvider")
    _package = "onnxruntime-migraphx or the plugin onnxruntime-ep-migraphx, or Hygon's build for a DCU"

    def _own_provider(self, device: str) -> tuple[str, dict[str, str]]:
        if find_spec("migraphx") and find_spec("onnxruntime_ep_migraphx"):
            # From ROCm 10 on, this import loads the libraries that the plugin links.
            import_module("migraphx")
        if (package := plugins.package_of("migraphx")) is None:
            return super()._own_provider(device)
        return plugins.register(
            import_runtime(), package.get_ep_name(), package.get_library_path(), int(device)
        ), {}


def _installed(providers: Sequence[str], package: str) -> str:
    available = import_runtime().get_available_providers()
    if found := [provider for provider in providers if provider in available]:
        return found[0]
    from importlib.metadata import distributions

    names = {str(each.metadata["Name"]).lower().replace("_", "-") for each in distributions()}
    builds = sorted(names & {"onnxruntime", *(f"onnxruntime-{build}" for build in _GPU_BUILDS)})
    clash = (
        f"{' and '.join(builds)} are installed in the same folder, and one has overwritten the other"
        if len(builds) > 1
        else "Its builds install into the same folder and break each other, so keep only one"
    )
    raise Unavailable(
        f"This ONNX Runtime lacks {' and '.join(providers)}; it has {', '.join(available)}. {clash}: "
        f"run `pip uninstall {' '.join(builds) or 'onnxruntime'}`, then install {package}."
    )


def _parsed(options: Mapping[str, Any]) -> dict[str, Any]:
    return parse_options(options, _PARSERS, "ONNX Runtime")


def _session_settings(options: Mapping[str, Any]) -> SessionSettings:
    parsed = _parsed(options)
    allowed = parsed.get("cpu_fallback", True)
    entries = {
        "session.record_ep_graph_assignment_info": "1",
        "session.disable_cpu_ep_fallback": str(int(not allowed)),
    }
    return SessionSettings.from_parsed(entries | parsed)


def _is_conversion(node: Any) -> bool:
    """True for rounding and layout nodes, which are not counted as layers."""
    is_added = node.op_type == "Transpose" and re.fullmatch(r"Transpose(_token_\d+)?", node.name)
    return bool(is_added) or node.op_type in ("QuantizeLinear", "DequantizeLinear")


def _placed(info: EngineInfo, session: Any, provider: str) -> EngineInfo:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        unknown = (
            "this ONNX Runtime does not tell where layers run; the option cpu_fallback=false forbids the CPU"
        )
        return replace(info, notes=[*info.notes, unknown])
    nodes = [
        (part.ep_name, node)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if provider != plugins.QNN_PROVIDER or not _is_conversion(node)
    ]
    fallbacks = {
        node.name
        or f"{node.op_type}_{index}": f"{node.op_type} runs on {'the CPU' if name == CPU_PROVIDER else name}"
        for index, (name, node) in enumerate(nodes)
        if name != provider
    }
    coverage = sum(name == provider for name, _ in nodes) / len(nodes) if nodes else 1.0
    if not coverage and provider == plugins.QNN_PROVIDER:
        raise EngineError(
            "QNN took no layer, so ONNX Runtime fell back to the CPU for the whole model. "
            "QNN needs a fixed size for every axis, which backend qnn sees to, a provider.backend_path that "
            f"it can load, and layers that the chip has in {info.precision}: "
            f"{listed_fallbacks(fallbacks)}"
        )
    return replace(info, device=info.device if coverage else "cpu", coverage=coverage, fallbacks=fallbacks)
