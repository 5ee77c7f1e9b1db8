"""Runs an fp16 ONNX model in fp32, and fails a call in which an fp16 tensor would overflow."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.backends.onnxruntime.build import outline_of
from pytest_infer.backends.onnxruntime.cpu import CpuBackend
from pytest_infer.backends.onnxruntime.engine import (
    CPU_PROVIDER,
    CUSTOM_OPS,
    OrtEngine,
    SessionSettings,
    inputs_of,
    libraries,
    open_session,
)
from pytest_infer.backends.overflow import Peak, require_no_overflow
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo
from pytest_infer.errors import Unsupported
from pytest_infer.models.onnx.outline import NOTE_KEY

if TYPE_CHECKING:
    from pytest_infer.models.onnx.probes import Probe


class OnnxOverflowCheck(CpuBackend):
    """Loads a copy of the model that also gives the peak of each fp16 tensor."""

    def load(self, built: Path, case: Case) -> OrtEngine:
        settings = SessionSettings(spinning=False, custom_ops=libraries(case.options.get(CUSTOM_OPS, ())))
        is_derived = NOTE_KEY in outline_of(built).metadata
        with tempfile.TemporaryDirectory() as folder:
            probed = Path(folder, "probed.onnx")
            try:
                from pytest_infer.models.onnx.probes import write_fp16_probed

                probes = write_fp16_probed(built, probed, is_derived=is_derived)
                session = open_session(probed, CPU_PROVIDER, case.threads, settings)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # onnx's and protobuf's exceptions share no other base.
                raise Unsupported(f"its layers cannot be exposed: {error}") from None
        info = EngineInfo(device=case.device, precision=case.precision, inputs=inputs_of(session))
        return _ProbedEngine(session, info, probes)


class _ProbedEngine(OrtEngine):
    def __init__(self, session: Any, info: EngineInfo, probes: Sequence[Probe]) -> None:
        super().__init__(session, info)
        self._probes = probes

    def run(self, inputs: Arrays) -> Arrays:
        outputs = super().run(inputs)
        peaks = [
            Peak(each.place, float(outputs[each.output]), each.layers, each.can_keep_float)
            for each in self._probes
        ]
        require_no_overflow(peaks)
        return {}
