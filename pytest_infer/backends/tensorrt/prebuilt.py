"""Takes an engine that the user has built, so that the file that ships is the one that is measured."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import BuildJob
from pytest_infer.backends.tensorrt import placement
from pytest_infer.backends.tensorrt.options import TrtOptions
from pytest_infer.backends.tensorrt.placement import EngineFacts, InspectedLayer
from pytest_infer.errors import InputError
from pytest_infer.importers.trtexec.layers import ON_GPU

DETAILED = "Build it with --profilingVerbosity=detailed, or in Python with ProfilingVerbosity.DETAILED."
_MAX_HEADER_BYTES = 1 << 20


@dataclass(frozen=True)
class Inspected:
    """What TensorRT says of an engine."""

    layers: Sequence[InspectedLayer]
    tensors: Mapping[str, Any]
    """As in `EngineFacts`, in the shapes of the case."""


def adopt(
    job: BuildJob, inspect: Callable[[Path], Inspected], key: Mapping[str, object], *, dla: bool
) -> Path:
    """Returns a folder with a copy of the engine and its facts, as `build_engine` does."""

    def make(folder: Path) -> None:
        (target := folder / "engine").mkdir()
        _copy_plan(job.model, target / placement.PLAN_FILE)
        _facts(job, inspect(target / placement.PLAN_FILE), dla=dla).save(target)

    case = {"batch": job.case.batch, "precision": job.case.precision, "shapes": dict(job.shapes)}
    folder = (
        job.cached({"prebuilt": job.model_sha256, **key, **case, "axes": dict(job.batch_axes)}, make)
        / "engine"
    )
    TrtOptions.parse(job.case.options).require_allowed(EngineFacts.read(folder).fallbacks)
    return folder


def does_not_load(name: str, version: str, device: str) -> InputError:
    return InputError(
        f"TensorRT {version} cannot load {name} on this {device}. An engine runs only with the release of "
        "TensorRT and the kind of device that built it, and this one is from another, or is damaged. Build "
        "it again on this machine, or give its ONNX file."
    )


def shape_for(job: BuildJob, name: str, declared: Sequence[int], usual: Sequence[int]) -> list[int]:
    """An input's shape for the case. `declared` has -1 for a dynamic axis, and `usual` a size for each."""
    axis = job.batch_axes.get(name, 0)
    wanted = list(job.shapes.get(name) or [size for at, size in enumerate(usual) if at != axis])
    if axis is not None and declared:
        wanted.insert(axis, job.case.batch)
    if len(wanted) != len(declared):
        raise InputError(
            f"Model(shapes=) does not fit {name!r}, which is {list(declared)} with its batch axis."
        )
    return [want if size < 0 else size for size, want in zip(declared, wanted, strict=True)]


def _copy_plan(source: Path, target: Path) -> None:
    """Ultralytics writes a length and that much JSON before the engine."""
    with source.open("rb") as file, target.open("wb") as copy:
        start, length = 0, int.from_bytes(file.read(4), "little")
        with suppress(ValueError):
            if length <= _MAX_HEADER_BYTES and isinstance(json.loads(file.read(length)), dict):
                start = file.tell()
        file.seek(start)
        shutil.copyfileobj(file, copy)


def _facts(job: BuildJob, found: Inspected, *, dla: bool) -> EngineFacts:
    asked, name = job.case.precision, job.model.name
    # An fp32 build never uses a lower precision, so the lowest that shows is the engine's own.
    lowest = next(iter(placement.low_precisions_in(found.layers)[::-1]), None)
    precision, notes = placement.precision_of(found.layers, asked)
    if (held := lowest if lowest == "int8" or (lowest and asked == "fp32") else precision) != asked:
        raise InputError(
            f"{name} is an {held} engine, and this case is {asked}. Give the test precisions=[{held!r}], or "
            f"the engine as Model(..., variants={{{held!r}: PATH}})."
        )
    notes = [f"the engine does not show its precision, so {asked} is taken on trust"] if notes else []
    layer_types = {layer["Name"]: str(layer.get("LayerType", "")) for layer in found.layers}
    on_dla, on_gpu = placement.split_by_device(found.layers)
    if dla and not any(layer_types.values()):
        raise InputError(f"{name} does not show which of its layers run on the DLA, so none may. {DETAILED}")
    if dla != bool(on_dla):
        device, backend = ("GPU", "tensorrt or trtexec") if dla else ("DLA", "dla or trtexec-dla")
        raise InputError(f"{name} was built for the {device}. Run it on backend {backend}.")
    fallbacks = dict.fromkeys(placement.placement([], on_gpu, {})[1], ON_GPU) if dla else {}
    return EngineFacts(
        asked,
        # An engine does not say how many of the model's layers each of its segments holds.
        coverage=None if fallbacks else 1.0,
        dla_segments=len(on_dla) or None,
        fallbacks=fallbacks,
        notes=notes,
        layer_types=layer_types,
        tensors=found.tensors,
    )
