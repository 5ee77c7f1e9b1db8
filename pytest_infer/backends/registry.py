"""Finds a backend by name: built in, from an entry point, or as `module:Class`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import cast

from pytest_infer.backends.protocol import Backend
from pytest_infer.backends.python import uses_gpu
from pytest_infer.errors import InputError, suggest
from pytest_infer.models.factory import is_factory
from pytest_infer.models.model import is_language_model, is_python_file, is_torch
from pytest_infer.models.server_url import is_server

_BUILT_IN = {
    "cpu": "pytest_infer.backends.onnxruntime.cpu:CpuBackend",
    "cuda": "pytest_infer.backends.onnxruntime.providers:CudaBackend",
    "dcu": "pytest_infer.backends.onnxruntime.providers:DcuBackend",
    "dla": "pytest_infer.backends.tensorrt.api:DlaBackend",
    "kneron": "pytest_infer.backends.kneron.backend:KneronBackend",
    "litert": "pytest_infer.backends.litert.backend:LiteRtBackend",
    "mace": "pytest_infer.backends.mace.backend:MaceBackend",
    "onnxruntime": "pytest_infer.backends.onnxruntime.providers:ProviderBackend",
    "openai": "pytest_infer.backends.openai.backend:OpenAiBackend",
    "openvino": "pytest_infer.backends.openvino:OpenVinoBackend",
    "qnn": "pytest_infer.backends.onnxruntime.qnn:QnnBackend",
    "vela": "pytest_infer.backends.vela.backend:VelaBackend",
    "tensorflow": "pytest_infer.backends.tensorflow.backend:TensorFlowBackend",
    "tensorflow-gpu": "pytest_infer.backends.tensorflow.backend:TensorFlowGpuBackend",
    "tftrt": "pytest_infer.backends.tensorflow.tftrt:TfTrtBackend",
    "tensorrt": "pytest_infer.backends.tensorrt.api:TensorRtBackend",
    "trtexec": "pytest_infer.backends.tensorrt.trtexec:TrtexecBackend",
    "trtexec-dla": "pytest_infer.backends.tensorrt.trtexec:TrtexecDlaBackend",
    "python": "pytest_infer.backends.python:PythonBackend",
    "python-gpu": "pytest_infer.backends.python:PythonGpuBackend",
    "torch": "pytest_infer.backends.torch.backend:TorchBackend",
    "torch-cuda": "pytest_infer.backends.torch.backend:TorchCudaBackend",
}
DEFAULT_EMULATOR = "pytest_infer.backends.emulation:Emulator"
ONNX_EXPORTER = "pytest_infer.backends.torch.backend:OnnxExporter"
TORCH, PYTHON = ("torch", "torch-cuda"), ("python", "python-gpu")
SERVER = "openai"
_WITHOUT_ONNX = (*TORCH, *PYTHON, SERVER, "tensorflow", "tensorflow-gpu", "tftrt", "litert", "mace", "vela")
_MEMBERS = ("precisions", "device_kind", "devices", "build", "load")


def names() -> list[str]:
    return list({**_BUILT_IN, **_registered()})


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def third_party_names() -> list[str]:
    return list(_registered())


def default_for(model: Path | str) -> str:
    """The backend that runs a model when none is given."""
    if is_python_file(model):
        return "python-gpu" if uses_gpu(model) else "python"
    if is_server(model):
        return SERVER
    return "torch" if is_torch(model) or is_language_model(model) else "cpu"


def only_backends_for(model: Path | str) -> tuple[str, ...]:
    """For a server or a language model, the built-in backends that can run it. For any other, none."""
    return (SERVER,) if is_server(model) else TORCH if is_language_model(model) else ()


def needs_export(name: str, model: Path | str) -> bool:
    """True if a model must be exported to ONNX for this backend."""
    if (only := only_backends_for(model)) and name not in only and (name in _BUILT_IN or SERVER in only):
        kind = "a server" if SERVER in only else "a language model in the format of transformers"
        raise InputError(f"Backend {name} cannot run {model}, which is {kind}. Use {' or '.join(only)}.")
    if name in _WITHOUT_ONNX:
        if is_factory(model) and name not in TORCH:
            raise InputError(
                f"Backend {name} cannot run the PyTorch model {model}. Use torch, or an ONNX backend."
            )
        return False
    # A user's own backend may read PyTorch's files itself.
    return is_factory(model) or (is_torch(model) and name in _BUILT_IN)


def address_of(name: str) -> str:
    """The `module:Class` that a name stands for."""
    if ":" in name:
        return name
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    registered = _registered()
    if name not in registered:
        raise InputError(f"There is no backend {name!r}. {suggest(name, names())}")
    return registered[name]


@cache
def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group="pytest_infer.backends")}


def create(name: str) -> Backend:
    module, _, attribute = address_of(name).partition(":")
    try:
        backend = getattr(import_module(module), attribute)()
    except Exception as error:
        raise InputError(
            f"Backend {name!r} cannot be made: {type(error).__name__}: {error}. It must be a class "
            "that takes no arguments, in a module that is installed or on pytest's `pythonpath`."
        ) from None
    if lacking := [member for member in _MEMBERS if not hasattr(backend, member)]:
        raise InputError(f"Backend {name!r} lacks {', '.join(lacking)}. See pytest_infer.Backend.")
    return cast(Backend, backend)
