"""Backend `cpu`: ONNX models on ONNX Runtime's CPU provider."""

from __future__ import annotations

import functools
import platform
from collections.abc import Sequence
from pathlib import Path

from pytest_infer.backends.onnxruntime.build import runnable_for, runnable_outline
from pytest_infer.backends.onnxruntime.engine import (
    CPU_PROVIDER,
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
from pytest_infer.backends.protocol import BuildJob, Case, EngineInfo
from pytest_infer.errors import EngineError
from pytest_infer.models.onnx.outline import NOTE_KEY, OnnxOutline

_MACHINES_WITH_FP16 = ("aarch64", "arm64")
# On x86 without VNNI the fastest int8 kernels saturate, so a derived model's score would depend on the
# machine. A user's own file runs without this, as it would in production.
_EXACT_INT8 = {"session.x64quantprecision": "1"}


class CpuBackend:
    """The default backend. It derives fp16 and int8 from an fp32 ONNX model, and runs them on the CPU."""

    precisions: Sequence[str] = ("fp32", "fp16", "int8")
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        import_runtime()
        return ["0"]

    def build(self, job: BuildJob) -> Path:
        SessionSettings.from_options(job.case.options)  # A mistyped option should not wait for a build.
        return runnable_for(job)

    def load(self, built: Path, case: Case) -> OrtEngine:
        settings = SessionSettings.from_options(case.options)
        outline = runnable_outline(built)
        note = outline.metadata.get(NOTE_KEY)
        notes = [note] if note else []
        session = None
        if note is not None and "int8" in outline.precisions and _int8_can_saturate():
            exact = SessionSettings.from_options({**_EXACT_INT8, **case.options})
            try:
                session = open_session(built, CPU_PROVIDER, case.threads, exact)
                settings = exact
            except EngineError:  # The exact kernels fail to load where layers share a weight.
                notes.append("int8 can saturate on this CPU, which lacks VNNI, and lose accuracy")
        session = session or open_session(built, CPU_PROVIDER, case.threads, settings)
        precision = outline.precision_for(case.precision)
        info = EngineInfo(
            device=case.device,
            precision=precision,
            inputs=inputs_of(session),
            outputs=outputs_of(session) if is_ort_format(built) else None,
            computed_in="fp32" if computes_in_fp32(precision, outline, settings) else None,
            coverage=1.0,
            runtime={"onnxruntime": import_runtime().__version__},
            notes=notes + left_out_notes(session),
            quantised_share=outline.quantised_share(precision),
        )
        reopen = functools.partial(open_session, built, CPU_PROVIDER, case.threads, settings)
        return ProfilingOrtEngine(session, info, reopen)


@functools.cache
def _int8_can_saturate() -> bool:
    """False if this CPU is known not to need the exact int8 kernels, which are slower."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            return "_vnni" not in next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return True


def computes_in_fp32(precision: str, outline: OnnxOutline, settings: SessionSettings) -> bool:
    if precision == "fp16":
        return platform.machine().lower() not in _MACHINES_WITH_FP16
    if precision != "int8" or outline.has_int8_operators:
        return False
    # Float operators become integer ones only by fusing with the quantise nodes around them.
    fuses = settings.graph_optimization in ("extended", "all")
    fuses = fuses and settings.config_entries.get("session.disable_quant_qdq") != "1"
    return not (fuses and "QuantizeLinear" in outline.operators)
