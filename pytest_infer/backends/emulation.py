"""Emulates an absent accelerator on the CPU: its precision and, for a DLA, which layers it supports."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pytest_infer.backends.onnxruntime.build import is_stored_as_asked, model_for, outline_of
from pytest_infer.backends.onnxruntime.engine import (
    CPU_PROVIDER,
    OrtEngine,
    SessionSettings,
    import_runtime,
    inputs_of,
    open_session,
)
from pytest_infer.backends.overflow import FP16_OVERFLOW, Peak
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.backends.tensorrt import dla_rules
from pytest_infer.backends.tensorrt.options import TrtOptions
from pytest_infer.errors import EngineError, Unsupported
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8

_REVISION = 2  # Raise it when the rounding or the rules change.
# Fusing quantise nodes would bring in this CPU's own kernels, which saturate without VNNI.
_SETTINGS = SessionSettings(config_entries={"session.disable_quant_qdq": "1"})


class Emulator:
    """The default emulator, which covers only precision. Its build is a file that names the model to run."""

    precisions = ("fp32", "fp16", "int8")
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        import_runtime()
        return ()

    def build(self, job: BuildJob) -> Path:
        if job.case.precision not in self.precisions:
            raise Unsupported(f"{job.case.precision} cannot be emulated.")
        is_stored_as_asked(job)
        facts = self._placement(job)
        facts |= (
            _rounded(job)
            if job.case.precision == "fp16"
            else {"model": str(model_for(job, int8=SYMMETRIC_INT8))}
        )
        text = json.dumps(facts)
        return (
            job.cached({"emulation": text}, lambda folder: (folder / "run.json").write_text(text))
            / "run.json"
        )

    def _placement(self, job: BuildJob) -> dict[str, Any]:
        return {"notes": ["emulation checks the precision alone, and not which layers the device supports"]}

    def load(self, built: Path, case: Case) -> EmulatedEngine:
        facts = json.loads(built.read_text())
        model = Path(facts["model"])
        session = open_session(model, CPU_PROVIDER, case.threads, _SETTINGS)
        info = EngineInfo(
            device=case.device,
            precision=case.precision,
            inputs=inputs_of(session),
            runtime={"onnxruntime": import_runtime().__version__},
            quantised_share=outline_of(model).quantised_share(case.precision),
            **{key: facts[key] for key in ("coverage", "dla_segments", "fallbacks", "notes") if key in facts},
        )
        return EmulatedEngine(session, info, facts.get("probes", {}))


class DlaEmulator(Emulator):
    """Also predicts, from NVIDIA's restrictions, which layers would fall back to the GPU."""

    def _placement(self, job: BuildJob) -> dict[str, Any]:
        from pytest_infer.models.onnx import graph as onnx_graph

        options, case = TrtOptions.parse(job.case.options), job.case
        with tempfile.TemporaryDirectory() as scratch:
            graph = onnx_graph.make_static(
                job.model, Path(scratch, "model.onnx"), case.batch, job.shapes, job.batch_axes
            )
        fallbacks = dla_rules.fallbacks(graph.operators, options.chip, case.precision, options.jetpack)
        options.require_allowed(fallbacks)
        if fallbacks and len(fallbacks) == len(graph.operators):
            raise EngineError("No layer of the model can run on the DLA, so all of it would run on the GPU.")
        notes = [f"placement is predicted from NVIDIA's restrictions for {options.chip.title()}'s DLA"]
        if "int8" in outline_of(job.model).precisions:
            notes.append("a DLA runs a model with quantise nodes only from TensorRT 11.4.1 on")
        coverage = 1 - len(fallbacks) / max(1, len(graph.operators))
        runs = groupby(operator.name not in fallbacks for operator in graph.operators)
        segments = sum(is_on_dla for is_on_dla, _ in runs)
        return {"coverage": coverage, "dla_segments": segments, "fallbacks": fallbacks, "notes": notes}


def _rounded(job: BuildJob) -> dict[str, Any]:
    import onnx

    from pytest_infer.models.onnx import probes as onnx_probes

    def make(folder: Path) -> None:
        probes = onnx_probes.write_probed(job.model, folder / "model.onnx", round_to_fp16=True)
        (folder / "probes.json").write_text(json.dumps({name: layer for name, (_, layer) in probes.items()}))

    folder = job.cached({"rounded": job.model_sha256, "revision": _REVISION, "onnx": onnx.__version__}, make)
    return {"model": str(folder / "model.onnx"), "probes": json.loads((folder / "probes.json").read_text())}


class EmulatedEngine(OrtEngine):
    """Raises on an fp16 overflow. `probes` maps each extra output, a layer's peak value, to that layer."""

    def __init__(self, session: Any, info: EngineInfo, probes: dict[str, str]) -> None:
        super().__init__(session, info)
        self._probes = probes

    def run(self, inputs: Arrays) -> Arrays:
        outputs = super().run(inputs)
        # Every layer is checked, because a later one, such as a sigmoid, can hide an overflow.
        for name, layer in self._probes.items():
            if (peak := float(outputs.pop(name))) >= FP16_OVERFLOW:
                fix = "Rescale that layer or the inputs, or run the model in another precision."
                raise Peak(layer, peak).error(fix)
        return outputs
