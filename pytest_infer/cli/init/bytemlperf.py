"""Reads a ByteMLPerf workload file, and its model's entry in the model_zoo folder beside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_infer import settings
from pytest_infer.errors import InputError
from pytest_infer.storage import json_text, text

_MAX_BYTES = 10**6
_SWITCHES = ("test_perf", "test_accuracy", "test_numeric", "compile_only")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a ByteMLPerf workload asks for, in the terms of a test. `read` makes one."""

    name: str
    batches: tuple[int, ...]
    speed: bool
    accuracy: bool
    agreement: bool
    model: Path
    """The model's path, or the path where it was expected if it is missing."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read(path: Path) -> Workload:
    data = _document(path)
    name = data.get("model")
    if not (isinstance(name, str) and name.strip() and data.keys() & {"batch_sizes", *_SWITCHES}):
        raise InputError(
            f'{path} is not a ByteMLPerf workload, which has "model" and "batch_sizes". Give a file from '
            "its workloads folder, or a model."
        )
    speed, accuracy, agreement, compile_only = (
        settings.checked(settings.switch, data.get(key, False), f"{key} in {path}") for key in _SWITCHES
    )
    notes = []
    if data.keys() & {"iterations", "clients"}:
        notes.append("iterations and clients are left out: a test times one client for --infer-duration.")
    if accuracy and data.get("data_percent", 100) not in (100, -1):
        notes.append("data_percent is left out: score a subset with --infer-samples=N.")
    entry_path = path.absolute().parent.parent / "model_zoo" / f"{name}.json"
    entry = _document(entry_path) if entry_path.is_file() else {}
    return Workload(
        name=name,
        batches=settings.checked(settings.counts, data.get("batch_sizes") or 1, f"batch_sizes in {path}"),
        speed=speed and not compile_only,
        accuracy=accuracy and not compile_only,
        agreement=agreement and not compile_only,
        model=_model(path, name, entry.get("model_path")),
        shapes=_shapes(entry.get("input_shape")),
        notes=notes,
    )


def _document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a ByteMLPerf workload. Check the path.")
    try:
        data = json_text.loads("\n".join(line for _, line in text.read_lines(path)))
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). Fix it.") from None
    return {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}


def _model(workload: Path, name: str, listed: object) -> Path:
    if isinstance(listed, str) and listed:
        # The zoo's paths start in the folder above general_perf.
        places = [folder / listed for folder in workload.absolute().parents[1:3]]
        return next((place for place in places if place.exists()), places[-1])
    names = [f"{name}.onnx", f"{name}.tflite", name]
    places = [folder / each for folder in (Path(), workload.parent) for each in names]
    return next((place for place in places if place.exists()), places[0])


def _shapes(listed: object) -> dict[str, tuple[int, ...]]:
    """The shape of one sample of each input. Names lose TensorFlow's ":0", as they do in the runtime."""
    return {
        name.removesuffix(":0"): tuple(shape[1:])
        for name, shape in (listed if isinstance(listed, dict) else {}).items()
        if isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape[1:])
    }
