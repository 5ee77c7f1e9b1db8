"""Converts a deployment for one precision and batch size, with MACE's own converter."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends.mace import mace_run
from pytest_infer.backends.mace.deployment import Deployment, as_yaml
from pytest_infer.backends.mace.mace_run import MODEL_FILES, MaceRun, MaceTensor
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.protocol import BuildJob, Calibration
from pytest_infer.errors import EngineError, Unavailable, Unsupported
from pytest_infer.models import model_files

FACTS = "mace.json"
_REVISION = 1  # Raise it when a build's content changes.
_SOURCE, _RANGES = "model_file_path", "quantize_range_file"
_PRECISIONS = {"gpu": ("fp32", "fp16"), "dsp": ("int8",), "hta": ("int8",), "htp": ("int8",)}
_STORED = {"DT_FLOAT": "fp32", "DT_HALF": "fp16", "DT_FLOAT16": "fp16", "DT_BFLOAT16": "bf16"}


def build_deployment(job: BuildJob, given: Deployment) -> Path:
    deployment = _at_precision(given, job.case.precision)
    any_batch = _has_dynamic_batch(deployment)
    if any_batch:
        deployment = _at_batch(deployment, job.case.batch)
    elif job.case.batch not in (leading := [port.shape[0] for port in deployment.inputs]):
        raise Unsupported(
            f"{job.model.name} fixes the batch size at {leading[0]}, so it cannot run at {job.case.batch}. "
            "Give each batch size a deployment with its shapes."
        )
    # A deployment that is quantised with no range file was trained with its ranges.
    calibrates = (
        job.case.precision == "int8" and not given.rest.get("quantize") and _RANGES not in given.files
    )
    tensors = [port.tensor for port in deployment.inputs]
    calibration = job.calibration(tensors, job.case.batch) if calibrates else None
    key = {
        "mace": [_converter_sha256(), _REVISION],
        "deployment": repr(replace(deployment, files={})),
        "calibration": calibration and calibration.sha256,
    }
    return job.cached(key, partial(_make, deployment, any_batch, calibration, job.case.device))


def _at_precision(deployment: Deployment, precision: str) -> Deployment:
    offered = _PRECISIONS.get(deployment.runtime, (precision,))
    if precision not in offered:
        raise Unsupported(
            f"MACE's runtime {deployment.runtime} has no {precision}; it has {', '.join(offered)}."
        )
    rest = dict(deployment.rest)
    if precision == "int8":
        if "16" in str(schema := rest.get("quantize_schema", "")):
            raise Unsupported(f"The quantize_schema {schema} is not int8, and backend mace has no int16.")
        return replace(deployment, rest=rest | {"quantize": 1, "data_type": "fp32_fp32"})
    half = "fp16_fp16" if rest.get("data_type") == "fp16_fp16" else "fp16_fp32"
    rest = {key: value for key, value in rest.items() if not key.startswith("quantize")}
    return replace(
        deployment,
        rest=rest | {"data_type": half if precision == "fp16" else "fp32_fp32"},
        files={key: file for key, file in deployment.files.items() if key != _RANGES},
        sha256s={key: digest for key, digest in deployment.sha256s.items() if key != _RANGES},
    )


def _has_dynamic_batch(deployment: Deployment) -> bool:
    """Always False for a source other than a local ONNX file, since reading it would need its framework."""
    source = deployment.files[_SOURCE]
    if str(deployment.rest["platform"]).lower() != "onnx" or isinstance(source, str):
        return False
    from pytest_infer.models.onnx import graph as onnx_graph

    onnx_build.outline_of(source)
    return onnx_graph.has_dynamic_batch(source, {port.name for port in deployment.inputs})


def _at_batch(deployment: Deployment, batch: int) -> Deployment:
    def resized(port: MaceTensor) -> MaceTensor:
        batched = port.shape[0] == deployment.inputs[0].shape[0]
        return replace(port, shape=[batch, *port.shape[1:]]) if batched else port

    return replace(
        deployment,
        inputs=list(map(resized, deployment.inputs)),
        outputs=list(map(resized, deployment.outputs)),
    )


def _converter_sha256() -> str:
    digest = hashlib.sha256()
    for file in sorted((mace_run.checkout() / "tools/python").rglob("*.py")):
        # The converter writes this one by itself, on its first run.
        if not file.name.endswith("_pb2.py"):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _make(
    deployment: Deployment, any_batch: bool, calibration: Calibration | None, serial: str, folder: Path
) -> None:
    with tempfile.TemporaryDirectory(prefix="pytest-infer-mace-") as name:
        scratch = Path(name)
        if any_batch:
            deployment = _with_static_source(deployment, scratch / "static.onnx")
        if calibration:
            deployment = _calibrated(deployment, calibration, serial, scratch / "float")
        converted = _convert(deployment, scratch / "final")
        for file in MODEL_FILES:
            shutil.copyfile(converted / file, folder / file)
        facts = {
            "inputs": list(map(asdict, deployment.inputs)),
            "outputs": list(map(asdict, deployment.outputs)),
            "runtime": deployment.runtime,
            "abis": deployment.abis,
            "limit_kernel_time": bool(deployment.rest.get("limit_opencl_kernel_time")),
            **_read_back((converted / "model.pb_txt").read_text(errors="replace"), deployment.runtime),
        }
    (folder / FACTS).write_text(json.dumps(facts))


def _with_static_source(deployment: Deployment, target: Path) -> Deployment:
    """Fixes the ONNX file's shapes, because the converter takes those of inner tensors from the file."""
    from pytest_infer.models.onnx import graph as onnx_graph

    shapes = {
        port.name: [port.shape[axis] for axis in (3, 1, 2)]
        if port.format == "NHWC" and len(port.shape) == 4
        else port.shape[1:]
        for port in deployment.inputs
    }
    onnx_graph.make_static(Path(deployment.files[_SOURCE]), target, deployment.inputs[0].shape[0], shapes)
    return replace(
        deployment,
        files={**deployment.files, _SOURCE: target},
        sha256s={**deployment.sha256s, _SOURCE: model_files.sha256_of(target)},
    )


def _calibrated(deployment: Deployment, calibration: Calibration, serial: str, scratch: Path) -> Deployment:
    """Adds each tensor's range, measured by running the float model on the device's CPU."""
    as_float = _at_precision(replace(deployment, runtime="cpu"), "fp32")
    converted = _convert(as_float, scratch, "quantize_stat: true\n")
    with closing(MaceRun(serial, converted, as_float.inputs, as_float.outputs, as_float.abis)) as program:
        ranges = program.ranges(calibration.batches())
    (scratch / "ranges").write_text(
        "".join(f"{name}@@{low},{high}\n" for name, (low, high) in ranges.items())
    )
    seen = [
        [(float(batch[port.name].min()), float(batch[port.name].max())) for batch in calibration.batches()]
        for port in deployment.inputs
    ]
    input_ranges = [f"{min(low for low, _ in pairs)},{max(high for _, high in pairs)}" for pairs in seen]
    return replace(
        deployment,
        files={**deployment.files, _RANGES: scratch / "ranges"},
        rest={"input_ranges": input_ranges, **deployment.rest},
    )


def _convert(deployment: Deployment, scratch: Path, preamble: str = "") -> Path:
    named = os.environ.get("MACE_PYTHON") or "python3"
    if not (python := shutil.which(named)):
        raise Unavailable(f"There is no {named}. Set MACE_PYTHON to the interpreter of MACE's converter.")
    scratch.mkdir()
    config = scratch / "deployment.yml"
    config.write_text(preamble + as_yaml(deployment, "model"))
    done = subprocess.run(
        [Path(python).absolute(), "tools/python/convert.py", f"--config={config}", f"--output={scratch}"],
        cwd=mace_run.checkout(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    converted = scratch / "model" / "model"
    if done.returncode or not all((converted / file).is_file() for file in (*MODEL_FILES, "model.pb_txt")):
        last = "\n  ".join(done.stdout.decode(errors="replace").strip().splitlines()[-8:])
        raise EngineError(
            f"MACE's converter failed in {python}. If that lacks its libraries, set MACE_PYTHON.\n  {last}"
        )
    return converted


def _read_back(graph: str, runtime: str) -> dict[str, Any]:
    """Reads the precision and the number of operators from the text form of the converted graph."""
    stated = re.search(r"^  data_type: (\w+)", graph, re.M)
    stored = stated[1] if stated else "DT_FLOAT"
    quantised = '"quantize_flag"' in graph or bool(re.search(r"data_type: DT_U?INT8", graph))
    return {
        "precision": "int8" if quantised else _STORED.get(stored, stored),
        "computed_in": "fp32" if (stored, runtime, quantised) == ("DT_HALF", "cpu", False) else None,
        "operators": len(re.findall(r"^  op \{", graph, re.M)),
    }
