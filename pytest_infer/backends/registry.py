"""The table of built-in backends. It also finds one by an entry point's name, or as `module:Class`.

No code above `backends/` names a backend: it reads the backend's row. So a new backend is one new row.
This module is imported to plan tests, so it imports no backend, numpy or runtime.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, cast

from pytest_infer.backends.info import BackendInfo, OptionsInfo, Takes
from pytest_infer.backends.protocol import Backend
from pytest_infer.errors import InputError, suggest

_HERE = "pytest_infer.backends"

_ORT_PACKAGES = r"onnxruntime(-(?!extensions|genai|tools|qnn).+)?"
_TENSORRT_PACKAGES = r"tensorrt(-cu\d+)?"
_TENSORFLOW_PACKAGES = r"tensorflow(-(cpu|gpu|rocm|macos|aarch64))?|tf-nightly"
_TRTEXEC_VERSION = f"{_HERE}.tensorrt.trtexec_program:describe_version"

_SESSION_ENTRIES = ("session.*", "optimization.*", "mlas.*")
_ORT_OPTIONS = OptionsInfo(
    lists=("custom_ops",),
    texts=(*_SESSION_ENTRIES, "provider.*", "provider_library"),
    defaults={"graph_optimization": "all", "spinning": True, "memory_arena": True, "memory_pattern": True},
    for_loading=("custom_ops",),
)
# A fixture's model is planned for the default backend. It may turn out to be a PyTorch model, whose options
# are swept too, or a `.py` model, whose own options are not.
_CPU_OPTIONS = replace(_ORT_OPTIONS, swept=(*_ORT_OPTIONS.defaults, *_SESSION_ENTRIES, "compile*"))
_DLA_OPTIONS = OptionsInfo(defaults={"gpu_fallback": False})
_TENSORFLOW_OPTIONS = OptionsInfo(texts=("signature",))
_TORCH_OPTIONS = OptionsInfo(defaults={"compile": False})
_SERVER_OPTIONS = OptionsInfo(texts=("model", "version"))
_NOT_SWEPT = OptionsInfo(swept=())

# The first row that takes a kind of model is the default for that kind.
_BUILT_IN = {
    "cpu": BackendInfo(
        f"{_HERE}.onnxruntime.cpu:CpuBackend",
        packages=_ORT_PACKAGES,
        runs_on_boards=True,
        options=_CPU_OPTIONS,
    ),
    "cuda": BackendInfo(
        f"{_HERE}.onnxruntime.providers:CudaBackend",
        packages=_ORT_PACKAGES,
        runs_on_boards=True,
        options=_ORT_OPTIONS,
    ),
    "dcu": BackendInfo(
        f"{_HERE}.onnxruntime.providers:DcuBackend",
        packages=_ORT_PACKAGES,
        runs_on_boards=True,
        options=_ORT_OPTIONS,
    ),
    "dla": BackendInfo(
        f"{_HERE}.tensorrt.api:DlaBackend",
        packages=_TENSORRT_PACKAGES,
        runs_on_boards=True,
        options=_DLA_OPTIONS,
    ),
    "kneron": BackendInfo(f"{_HERE}.kneron.backend:KneronBackend"),
    "litert": BackendInfo(
        f"{_HERE}.litert.backend:LiteRtBackend",
        Takes.TFLITE,
        packages="ai-edge-litert|tflite-runtime",
        runs_on_boards=True,
        options=OptionsInfo(texts=("delegate", "delegate.*", "signature")),
        suffix=".tflite",
        overflow_check=f"{_HERE}.litert.overflow:LiteRtOverflowCheck",
    ),
    "mace": BackendInfo(
        f"{_HERE}.mace.backend:MaceBackend", Takes.OWN_FORMAT, options=OptionsInfo(texts=("model",))
    ),
    "onnxruntime": BackendInfo(
        f"{_HERE}.onnxruntime.providers:ProviderBackend",
        packages=_ORT_PACKAGES,
        runs_on_boards=True,
        options=replace(_ORT_OPTIONS, required="provider"),
        simulator="qnn",
    ),
    "openai": BackendInfo(
        f"{_HERE}.openai.backend:OpenAiBackend",
        Takes.SERVER,
        packages="httpx",
        options=_SERVER_OPTIONS,
        client_modules=("httpx", "httpx_sse"),
    ),
    "oip": BackendInfo(
        f"{_HERE}.oip.backend:OipBackend",
        Takes.SERVER,
        packages="tritonclient",
        options=_SERVER_OPTIONS,
        client_modules=("tritonclient",),
    ),
    "service": BackendInfo(f"{_HERE}.service.backend:ServiceBackend", Takes.SERVICE, options=_SERVER_OPTIONS),
    "service-gpu": BackendInfo(
        f"{_HERE}.service.backend:ServiceGpuBackend", Takes.SERVICE, options=_SERVER_OPTIONS
    ),
    "openvino": BackendInfo(
        f"{_HERE}.openvino:OpenVinoBackend", packages="openvino", runs_on_boards=True, suffix=".xml"
    ),
    "qnn": BackendInfo(
        f"{_HERE}.onnxruntime.qnn:QnnBackend",
        packages="onnxruntime(-qnn)?",
        runs_on_boards=True,
        options=_ORT_OPTIONS,
        simulator="qnn",
    ),
    "vela": BackendInfo(
        f"{_HERE}.vela.backend:VelaBackend",
        Takes.TFLITE,
        packages="ethos-u-vela|ai-edge-litert",
        options=OptionsInfo(lists=("ignore_ops",), texts=("config", "signature")),
    ),
    "tensorflow": BackendInfo(
        f"{_HERE}.tensorflow.backend:TensorFlowBackend",
        Takes.SAVED_MODEL,
        packages=_TENSORFLOW_PACKAGES,
        options=_TENSORFLOW_OPTIONS,
    ),
    "tensorflow-gpu": BackendInfo(
        f"{_HERE}.tensorflow.backend:TensorFlowGpuBackend",
        Takes.SAVED_MODEL,
        packages=_TENSORFLOW_PACKAGES,
        options=_TENSORFLOW_OPTIONS,
    ),
    "tftrt": BackendInfo(
        f"{_HERE}.tensorflow.tftrt:TfTrtBackend",
        Takes.SAVED_MODEL,
        packages=_TENSORFLOW_PACKAGES,
        options=_TENSORFLOW_OPTIONS,
    ),
    "tensorrt": BackendInfo(
        f"{_HERE}.tensorrt.api:TensorRtBackend", packages=_TENSORRT_PACKAGES, runs_on_boards=True
    ),
    "trtexec": BackendInfo(
        f"{_HERE}.tensorrt.trtexec:TrtexecBackend", runs_on_boards=True, describe_version=_TRTEXEC_VERSION
    ),
    "trtexec-dla": BackendInfo(
        f"{_HERE}.tensorrt.trtexec:TrtexecDlaBackend",
        runs_on_boards=True,
        options=_DLA_OPTIONS,
        describe_version=_TRTEXEC_VERSION,
    ),
    "python": BackendInfo(
        f"{_HERE}.python:PythonBackend", Takes.CODE, runs_on_boards=True, options=_NOT_SWEPT, suffix=".py"
    ),
    "python-gpu": BackendInfo(
        f"{_HERE}.python:PythonGpuBackend", Takes.CODE, runs_on_boards=True, options=_NOT_SWEPT
    ),
    "torch": BackendInfo(
        f"{_HERE}.torch.backend:TorchBackend", Takes.TORCH, packages="torch", options=_TORCH_OPTIONS
    ),
    "torch-cuda": BackendInfo(
        f"{_HERE}.torch.backend:TorchCudaBackend", Takes.TORCH, packages="torch", options=_TORCH_OPTIONS
    ),
}
DEFAULT = "cpu"
"""The backend for an ONNX model, and for a case whose model is not known yet."""
DEFAULT_FOR_CODE = "python"
"""The backend for a `.py` model. It needs no runtime."""
DEFAULT_EMULATOR = f"{_HERE}.emulation:Emulator"
ONNX_OVERFLOW_CHECK = f"{_HERE}.onnxruntime.overflow:OnnxOverflowCheck"
ONNX_EXPORTER = f"{_HERE}.torch.backend:OnnxExporter"
REBATCHER = f"{_HERE}.onnxruntime.rebatcher:Rebatcher"
_MEMBERS = ("precisions", "device_kind", "devices", "build", "load")


def built_in() -> Mapping[str, BackendInfo]:
    return _BUILT_IN


def info(name: str) -> BackendInfo:
    """The backend's row. Any name that is not built in gets the row of a third-party backend."""
    return _BUILT_IN.get(name) or BackendInfo(
        _registered().get(name, name), Takes.UNKNOWN, runs_on_boards=True, options=_NOT_SWEPT
    )


def names() -> list[str]:
    return list({**_BUILT_IN, **_registered()})


def names_that_take(kind: Takes) -> tuple[str, ...]:
    """The built-in backends for a kind of model, with the default first."""
    return tuple(name for name, row in _BUILT_IN.items() if row.takes is kind)


def names_on_boards() -> list[str]:
    """The built-in backends that `--infer-remote` can run."""
    return [name for name, row in _BUILT_IN.items() if row.runs_on_boards]


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def third_party_names() -> list[str]:
    return list(_registered())


def address_of(name: str) -> str:
    """The `module:Class` that a name stands for. Raises InputError for an unknown name."""
    if ":" in name:
        return name
    if name not in _BUILT_IN and name not in _registered():
        raise InputError(f"There is no backend {name!r}. {suggest(name, names())}")
    return info(name).address


@cache
def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group="pytest_infer.backends")}


def resolve(address: str) -> Any:
    """Imports what a `module:name` stands for."""
    module, _, attribute = address.partition(":")
    return getattr(import_module(module), attribute)


def create(name: str) -> Backend:
    address = address_of(name)
    try:
        backend = resolve(address)()
    except Exception as error:
        raise InputError(
            f"Backend {name!r} cannot be made: {type(error).__name__}: {error}. It must be a class "
            "that takes no arguments, in a module that is installed or on pytest's `pythonpath`."
        ) from None
    if lacking := [member for member in _MEMBERS if not hasattr(backend, member)]:
        raise InputError(f"Backend {name!r} lacks {', '.join(lacking)}. See pytest_infer.Backend.")
    return cast(Backend, backend)
