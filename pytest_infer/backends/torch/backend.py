"""Backends `torch` and `torch-cuda`: PyTorch modules, in eager mode or compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer import settings
from pytest_infer.backends.options import Parsers, parse_options, with_prefix
from pytest_infer.backends.protocol import BuildJob, Case
from pytest_infer.backends.torch.files import format_of, require_safetensors
from pytest_infer.errors import InputError, Unavailable
from pytest_infer.extras import import_optional
from pytest_infer.models.factory import is_factory

if TYPE_CHECKING:
    from pytest_infer.backends.torch.engine import TorchEngine

_PARSERS: Parsers = {
    "compile": settings.switch,
    "compile.backend": str,
    "compile.mode": str,
    "compile.dynamic": settings.switch,
    "compile.fullgraph": settings.switch,
    "random": settings.switch,
}


class TorchBackend:
    """Runs a callable's module, a `.pt2` or TorchScript file, or a folder of transformers on the CPU."""

    precisions: Sequence[str] = ("fp32", "bf16", "fp16")
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        """Computes nothing and starts no thread, so that the process can still be forked."""
        import_optional("torch", "PyTorch", extra="torch")
        import pytest_infer.backends.torch.engine  # noqa: F401 - Its import must not count in a load's time.

        return ["0"]

    def build(self, job: BuildJob) -> Path:
        compiled = _compile_arguments(job.case.options) is not None
        if job.model.is_dir():
            require_safetensors(job.model)
        elif not is_factory(job.model) and format_of(job.model) == "torchscript" and compiled:
            raise InputError(
                f"torch.compile cannot compile TorchScript, such as {job.model.name}. Drop the option "
                "compile, or give a callable or a .pt2 file."
            )
        return job.model

    def load(self, built: Path, case: Case) -> TorchEngine:
        from pytest_infer.backends.torch.engine import TorchEngine

        return TorchEngine(built, case, _compile_arguments(case.options))


class TorchCudaBackend(TorchBackend):
    """As `TorchBackend`, on an NVIDIA GPU. It leases the same devices as `cuda` and `tensorrt`."""

    device_kind = "gpu"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    emulator = "pytest_infer.backends.torch.backend:TorchBackend"

    def devices(self) -> Sequence[str]:
        super().devices()
        import torch

        if torch.version.cuda is None:
            raise Unavailable(f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build.")
        if not torch.cuda.is_available():
            raise Unavailable(
                "PyTorch finds no GPU. Check the driver, CUDA_VISIBLE_DEVICES and, in a container, that it "
                "is given the GPU."
            )
        return [str(index) for index in range(torch.cuda.device_count())]

    def load(self, built: Path, case: Case) -> TorchEngine:
        from pytest_infer.backends.torch.cuda import CudaEngine

        return CudaEngine(built, case, _compile_arguments(case.options))


class OnnxExporter(TorchBackend):
    """Stands in for a backend in the process that exports a model. What it builds is an ONNX file."""

    def build(self, job: BuildJob) -> Path:
        from pytest_infer.backends.torch.export import export

        if job.model.is_dir():
            require_safetensors(job.model)
        return export(job)


def _compile_arguments(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of torch.compile, or None for eager mode."""
    parsed = parse_options(options, _PARSERS, "Backend torch")
    arguments = with_prefix(parsed, "compile.")
    if arguments and "compile" not in parsed:
        raise InputError(f"The option compile.{next(iter(arguments))} needs the option compile=true.")
    return {"fullgraph": True, **arguments} if parsed.get("compile") else None
