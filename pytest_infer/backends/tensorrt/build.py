"""The steps of building a TensorRT engine that do not depend on how TensorRT is driven."""

from __future__ import annotations

import json
import shutil
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_infer.backends import jetson
from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.onnxruntime.engine import CPU_PROVIDER, SessionSettings, open_session
from pytest_infer.backends.protocol import BuildJob, Calibration
from pytest_infer.backends.tensorrt import dla_rules, placement, prebuilt
from pytest_infer.backends.tensorrt.options import TrtOptions
from pytest_infer.backends.tensorrt.placement import EngineFacts, InspectedLayer
from pytest_infer.backends.tensorrt.prebuilt import Inspected
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8
from pytest_infer.models.model import is_tensorrt_engine
from pytest_infer.storage import atomic

_FIRST_STRONGLY_TYPED = 11
_REVISION = 2  # Raise it when a static model or the facts of its graph change.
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
    segments: int | None = None
    """The count of the DLA's segments, where `layers` do not show it."""


def build_engine(
    job: BuildJob,
    compile_engine: Callable[[CompileRequest], Compiled],
    calibrate: Callable[[], Calibration],
    inspect: Callable[[Path], Inspected],
    *,
    tool: str,
    version: str,
    device: str,
    dla: bool,
) -> Path:
    """Returns a folder with one static engine and its facts. Devices of the same model share it."""
    options, case = TrtOptions.parse(job.case.options), job.case
    device = " ".join(filter(None, [device, jetson.module()]))
    if is_tensorrt_engine(job.model):
        return prebuilt.adopt(job, inspect, {tool: version, "device": device, "dla": dla}, dla=dla)
    typed = int(version.partition(".")[0]) >= _FIRST_STRONGLY_TYPED
    source = onnx_build.model_for(job, int8=SYMMETRIC_INT8) if typed else job.model
    quantised = onnx_build.is_stored_as_asked(job) and case.precision == "int8"
    if dla and quantised and not typed:
        raise InputError(
            f"The DLA cannot run a model with quantise nodes under TensorRT {version}. "
            "Give the fp32 model and calibration=, and TensorRT calibrates it."
        )
    calibration = calibrate() if case.precision == "int8" and not (typed or quantised) else None
    calibrator = onnx_build.calibrator_of(job) if calibration else MINMAX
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
        **({} if calibrator == MINMAX else {"calibrator": calibrator}),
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


@on_host
def calibration_cache(job: BuildJob, version: str) -> str:
    """TensorRT's file of scales, from each tensor's range on the CPU, by the model's calibrator."""
    import onnx

    from pytest_infer.models.derive.ranges import ranges_of
    from pytest_infer.models.onnx import files
    from pytest_infer.models.onnx.graph import activations

    model = files.load(job.model)
    inputs, declared = ({value.name for value in each} for each in (model.graph.input, model.graph.output))
    made = sorted(activations(model) - inputs - declared)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    model.graph.output.extend(value for value in model.graph.input if value.name not in declared)
    with tempfile.TemporaryDirectory() as folder:
        files.save(model, path := Path(folder, _MODEL_FILE))
        session = open_session(path, CPU_PROVIDER, 1, SessionSettings())
    names = [output.name for output in session.get_outputs() if output.type == "tensor(float)"]
    ranges = ranges_of(
        session, names, onnx_build.calibration_for(job).batches(), onnx_build.calibrator_of(job)
    )
    major, minor, patch = [*map(int, version.split(".")), 1, 0][:3]
    number = f"{major}{minor}{patch:02}" if major < 10 else f"{major}{minor:02}{patch:02}"
    scales = {name: (max(-low, high) or 1.0) / 127 for name, (low, high) in ranges.items()}
    lines = [f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items()]
    return f"TRT-{number}-EntropyCalibration2\n" + "".join(lines)


def _facts(
    request: CompileRequest, graph: Mapping[str, Any], compiled: Compiled, *, dla: bool
) -> EngineFacts:
    precision, notes = placement.precision_of(compiled.layers, request.precision)
    layer_types = {layer["Name"]: str(layer.get("LayerType", "")) for layer in compiled.layers}
    facts = EngineFacts(precision, notes=notes, layer_types=layer_types, tensors=graph["tensors"])
    if not dla:
        return facts
    coverage, fallbacks = placement.placement(graph["operators"], compiled.on_gpu, graph["reasons"])
    if request.typed and request.precision == "int8":
        notes = [*notes, "int8 on the DLA has not been tried with TensorRT 11, so check its coverage"]
    segments = sum(kind.lower() == "dla" for kind in layer_types.values()) or compiled.segments
    placed = replace(facts, on_device=bool(compiled.on_dla), coverage=coverage, fallbacks=fallbacks)
    return replace(placed, notes=notes, dla_segments=segments)
