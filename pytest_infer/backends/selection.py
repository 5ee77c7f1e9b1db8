"""Says which backends can run a model, and which one does by default."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.backends import registry
from pytest_infer.backends.info import SERVERS, Takes
from pytest_infer.backends.python import uses_gpu
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models.factory import is_factory
from pytest_infer.models.model import is_language_model, is_python_file, is_tensorrt_engine, is_torch
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.models.pretrained import is_pretrained
from pytest_infer.models.server_url import is_server, speaks_oip
from pytest_infer.models.service import is_service


def default_for(model: Path | str) -> str:
    """The backend that runs a model when none is given."""
    if is_python_file(model):
        return "python-gpu" if uses_gpu(model) else registry.DEFAULT_FOR_CODE
    if is_server(model):
        return only_backends_for(model)[0]
    if is_tensorrt_engine(model):
        return "tensorrt"
    return registry.names_that_take(Takes.TORCH)[0] if is_torch(model) else registry.DEFAULT


def only_backends_for(model: Path | str) -> tuple[str, ...]:
    """For a server or a language model, the built-in backends that can run it. For any other, none."""
    if is_service(model):
        return registry.names_that_take(Takes.SERVICE)
    if is_server(model):
        return tuple(
            sorted(
                registry.names_that_take(Takes.SERVER), key=lambda name: (name == "oip") != speaks_oip(model)
            )
        )
    return registry.names_that_take(Takes.TORCH) if is_language_model(model) else ()


def for_model(name: str, model: Path | str) -> str:
    """The backend that this name means for a model. A service is started, whichever client calls it."""
    is_client = is_service(model) and registry.info(name).takes is Takes.SERVER
    return default_for(model) if is_client else name


def suits(name: str, model: Path | str) -> bool:
    """False if the backend is known not to take this kind of model. It does not tell file formats apart."""
    takes = registry.info(name).takes
    if is_python_file(model):
        return takes is Takes.CODE
    if takes is Takes.TORCH:
        return is_torch(model) and not is_server(model)
    if only := only_backends_for(model):
        # A third-party backend may read a language model's folder itself.
        return name in only or (takes is Takes.UNKNOWN and not is_server(model))
    return takes not in (Takes.CODE, *SERVERS)


def needs_export(name: str, model: Path | str) -> bool:
    """True if a model must be exported to ONNX for this backend."""
    if (only := only_backends_for(model)) and not suits(name, model):
        kind = "a server" if is_server(model) else "a model of transformers that is no classifier or embedder"
        shown = "this Service" if is_service(model) else model
        raise InputError(f"Backend {name} cannot run {shown}, which is {kind}. Use {' or '.join(only)}.")
    takes = registry.info(name).takes
    if takes is Takes.ONNX:
        return is_torch(model)
    if (is_factory(model) or is_pretrained(model)) and takes not in (Takes.TORCH, Takes.UNKNOWN):
        raise InputError(
            f"Backend {name} cannot run the PyTorch model {model}. Use torch, or an ONNX backend."
        )
    # A third-party backend may read PyTorch's files itself.
    return is_factory(model) and takes is Takes.UNKNOWN


def overflow_check_for(name: str, built: Path, onnx_file: Path | None) -> tuple[str, Path]:
    """The backend that checks an fp16 build of this one for overflow, and the file that it loads."""
    if own := registry.info(name).overflow_check:
        return own, built
    if onnx_file and (outline := read_outline(onnx_file)) and "fp16" in outline.precisions:
        return registry.ONNX_OVERFLOW_CHECK, onnx_file
    raise Unsupported("that needs the fp16 model as an ONNX or LiteRT file")
