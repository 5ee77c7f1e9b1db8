"""The steps of building a TensorRT engine that do not depend on how TensorRT is driven."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_infer.backends import jetson
from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.protocol import BuildJob, Calibration
from pytest_infer.backends.tensorrt import dla_rules, placement
from pytest_infer.backends.tensorrt.options import TrtOptions
from pytest_infer.backends.tensorrt.placement import EngineFacts, InspectedLayer
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8
from pytest_infer.storage import atomic

_FIRST_STRONGLY_TYPED = 11
_REVISION = 1  # Raise it when a static model or the facts of its graph change.
_MODEL_FILE, _GRAPH_FILE, _TIMINGS_FILE = "model.onnx", "graph.json", "timings.cache"


@dataclass(frozen=True)
class CompileRequest:
    """All that is needed to compile one engine, through the Python API or through trtexec."""

    model: Path
    """An ONNX file with fixed shapes, in a scratch folder."""
    plan: Path
    precision: str
    typed: bool
    """True if the file's types decide the precision, and builder flags do not."""
    calibration: Calibration | None
    options: TrtOptions
    timing_cache: Path
    """A private copy of the kernels' timings from earlier builds. It may not exist yet."""


@dataclass(frozen=True)
class Compiled:
    """The layers of a compiled engine, and the names of those on each device."""

    layers: Sequence[InspectedLayer]
    on_dla: Sequence[str]
    on_gpu: Sequence[str]


def build_engine(
    job: BuildJob,
    compile_engine: Callable[[CompileRequest], Compiled],
    calibrate: Callable[[], Calibration],
    *,
    tool: str,
    version: str,
    device: str,
    dla: bool,
) -> Path:
    """Returns a folder with one static engine and its facts. Devices of the same model share it."""
    options, case = TrtOptions.parse(job.case.options), job.case
    device = " ".join(filter(None, [device, jetson.module()]))
    typed = int(version.partition(".")[0]) >= _FIRST_STRONGLY_TYPED
    source = onnx_build.model_for(job, int8=SYMMETRIC_INT8) if typed else job.model
    quantised = onnx_build.is_stored_as_asked(job) and case.precision == "int8"
    if dla and quantised and not typed:
        raise InputError(
            f"The DLA cannot run a model with quantise nodes under TensorRT {version}. "
            "Give the fp32 model and calibration=, and TensorRT calibrates it."
        )
    calibration = calibrate() if case.precision == "int8" and not (typed or quantised) else None
    # Where TensorRT calibrates a float model, it chooses the layers itself, and there is no share.
    share = onnx_build.outline_of(source).quantised_share(case.precision)

    def make(folder: Path) -> None:
        target = folder / "engine"
        target.mkdir()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            shutil.copytree(_static_model(job, typed), scratch, dirs_exist_ok=True)
            model, graph = Path(scratch, _MODEL_FILE), json.loads(Path(scratch, _GRAPH_FILE).read_bytes())
            plan = target / placement.PLAN_FILE
            timings = Path(scratch, _TIMINGS_FILE)
            kept = job.cached({"timings of": version, "device": device}, lambda folder: None) / _TIMINGS_FILE
            with suppress(OSError):
                shutil.copyfile(kept, timings)
            request = CompileRequest(model, plan, case.precision, typed, calibration, options, timings)
            replace(_facts(request, graph, compile_engine(request), dla=dla), quantised_share=share).save(
                target
            )
            with suppress(OSError):
                atomic.write_bytes(kept, timings.read_bytes())

    key = {
        tool: version,
        "device": device,
        "dla": dla,
        "model": job.model_sha256 if source == job.model else model_files.sha256_of(source),
        "shapes": {name: list(shape) for name, shape in job.shapes.items()},
        "batch": case.batch,
        **({"batch_axes": dict(job.batch_axes)} if job.batch_axes else {}),
        "precision": case.precision,
        "calibration": calibration.sha256 if calibration else None,
        "workspace_mb": options.workspace_mb,
        **({} if share is None else {"quantised_share": share}),
    }
    folder = job.cached(key, make) / "engine"
    options.require_allowed(EngineFacts.read(folder).fallbacks)
    return folder


@on_host
def _static_model(job: BuildJob, typed: bool) -> Path:
    """A folder with the model at fixed shapes, and with what `_facts` needs to know of its graph."""
    from pytest_infer.models.onnx import graph as onnx_graph

    source, case = onnx_build.model_for(job, int8=SYMMETRIC_INT8) if typed else job.model, job.case

    def make(folder: Path) -> None:
        graph = onnx_graph.make_static(source, folder / _MODEL_FILE, case.batch, job.shapes, job.batch_axes)
        tensors = {
            role: [[value.name, value.dtype, value.shape] for value in values]
            for role, values in (("inputs", graph.inputs), ("outputs", graph.outputs))
        }
        # TensorRT gives no reasons. The oldest and Xavier's rules are the stricter, so they explain the most.
        reasons = {
            name: reason
            for chip in reversed(dla_rules.CHIPS)
            for name, reason in dla_rules.fallbacks(graph.operators, chip, case.precision, "5").items()
        }
        facts = {"tensors": tensors, "operators": [each.name for each in graph.operators], "reasons": reasons}
        (folder / _GRAPH_FILE).write_text(json.dumps(facts))

    key = {
        "static for tensorrt": _REVISION,
        "model": job.model_sha256 if source == job.model else str(source),
        "case": [case.batch, case.precision, dict(job.shapes), dict(job.batch_axes)],
    }
    return job.cached(key, make)


def _facts(
    request: CompileRequest, graph: Mapping[str, Any], compiled: Compiled, *, dla: bool
) -> EngineFacts:
    precision, notes = placement.precision_of(compiled.layers, request.precision)
    layer_types = {layer["Name"]: str(layer.get("LayerType", "")) for layer in compiled.layers}
    facts = EngineFacts(precision, notes=notes, layer_types=layer_types, tensors=graph["tensors"])
    if not dla:
        return facts
    coverage, fallbacks = placement.placement(graph["operators"], compiled.on_gpu, graph["reasons"])
    return replace(facts, on_device=bool(compiled.on_dla), coverage=coverage, fallbacks=fallbacks)
