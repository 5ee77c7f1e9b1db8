"""Backend `litert`: `.tflite` models on LiteRT's interpreter, with a delegate if one is named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.litert import model
from pytest_infer.backends.litert.build import to_fp16, to_int8
from pytest_infer.backends.litert.engine import LiteRtEngine, LiteRtOptions
from pytest_infer.backends.protocol import BuildJob, Case, EngineInfo, Tensor
from pytest_infer.backends.stored_precision import must_derive
from pytest_infer.errors import EngineError, InputError, Unsupported

_REVISION = 1  # Raise it when a derived model would change.
_DERIVED_FILE = "model.tflite"


class LiteRtBackend:
    """Runs `.tflite` models, and derives fp16 and int8 from an fp32 one."""

    precisions: Sequence[str] = ("fp32", "fp16", "int8", "int16", "int4")
    device_kind = "cpu"
    reference: tuple[str, str, Mapping[str, Any]] = ("litert", "fp32", {"delegate": "none"})

    def devices(self) -> Sequence[str]:
        model.import_part("interpreter")
        model.import_schema()
        return ()

    def shared_resource(self, options: Mapping[str, Any]) -> str | None:
        return "litert-delegate" if LiteRtOptions.parse(options).library else None

    def build(self, job: BuildJob) -> Path:
        return model_for(job, LiteRtOptions.parse(job.case.options).signature, self.precisions)

    def load(self, built: Path, case: Case) -> LiteRtEngine:
        options = LiteRtOptions.parse(case.options)
        subgraph = model.read(built, options.signature)
        if options.library and subgraph.index:
            raise InputError(
                "LiteRT tells what a delegate has taken only of a model's first signature. "
                f"Convert {subgraph.signature!r} to a model of its own."
            )
        engine = LiteRtEngine(built, subgraph, options, case)
        weights_only = subgraph.precision.startswith("int") and subgraph.float_activations
        in_float = f"the weights are {subgraph.precision}, and the values between layers float"
        engine.info = EngineInfo(
            device=case.device,
            precision=subgraph.precision,
            inputs=[
                Tensor(port.name, "float32" if engine.scales(port) else port.dtype, port.shape)
                for port in subgraph.inputs
            ],
            outputs=[Tensor(port.name, port.dtype, port.shape) for port in subgraph.outputs],
            computed_in="fp32" if subgraph.widened and not options.library else None,
            coverage=1.0,
            runtime={"litert": _version()},
            notes=[in_float] if weights_only and not subgraph.widened else [],
            quantised_share=subgraph.quantised_share if subgraph.precision == "int8" else None,
        )
        if options.library:
            engine.info = _delegated(engine, Path(options.library).name)
        return engine


def model_for(
    job: BuildJob, signature: str | None, offered: Sequence[str], *, integer_io: bool = False
) -> Path:
    """The file to run: the user's own, or one derived from it."""
    precision = job.case.precision
    subgraph = model.read(job.model, signature)
    if not must_derive(job, subgraph.precision, offered):
        return job.model
    if precision not in ("fp16", "int8"):
        raise Unsupported(
            f"{precision} cannot be derived from a LiteRT model. Give a converted file with "
            f'Model(variants={{"{precision}": ...}}).'
        )
    return _derived(job, signature, integer_io)


@on_host
def _derived(job: BuildJob, signature: str | None, integer_io: bool) -> Path:
    precision, subgraph = job.case.precision, model.read(job.model, signature)
    key: dict[str, object] = {"litert": _version(), "revision": _REVISION}
    key |= {"model": job.model_sha256, "precision": precision}
    calibration = None
    if precision == "int8":
        inputs = [Tensor(port.name, port.dtype, port.shape) for port in subgraph.inputs]
        # The case's batch size is not used, so that one derived model serves every case.
        batch = next((port.shape[0] for port in subgraph.inputs if port.shape), None) or 1
        calibration = job.calibration(inputs, batch)
        key |= {"calibration": calibration.sha256, "signature": subgraph.signature}
        key |= {"integer_io": True} if integer_io else {}

    def make(folder: Path) -> None:
        content = job.model.read_bytes()
        (folder / _DERIVED_FILE).write_bytes(
            to_int8(content, subgraph, calibration.batches(), integer_io=integer_io)
            if calibration
            else to_fp16(content)
        )

    return job.cached(key, make) / _DERIVED_FILE


def _delegated(engine: LiteRtEngine, delegate: str) -> EngineInfo:
    coverage, fallbacks = engine.placement()
    if not coverage:
        engine.close()
        raise EngineError(
            f"The delegate {delegate} took no operator, so the whole model would run on the CPU. Check "
            "which operators, precisions and shapes it supports, and whether the model must be compiled "
            "for it."
        )
    info = engine.info
    unread = f"{info.precision} is the model's precision; the delegate does not say what it computes in"
    return replace(
        info, device_name=delegate, coverage=coverage, fallbacks=fallbacks, notes=[*info.notes, unread]
    )


def _version() -> str:
    return str(import_module("ai_edge_litert").__version__)
