"""Reads one model of a MACE deployment YAML, and verifies the files that it names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_infer.backends.mace.mace_run import MaceTensor, file_name
from pytest_infer.errors import InputError, suggest
from pytest_infer.models import model_files
from pytest_infer.storage import text

RUNTIMES = ("cpu", "gpu", "dsp", "hta", "apu", "htp")
_RUNTIME_ALIASES = {"cpu+gpu": "gpu", "hexagon": "dsp"}
# Each key that names a file, with the key of its checksum.
_FILES = {
    "model_file_path": "model_sha256_checksum",
    "weight_file_path": "weight_sha256_checksum",
    "quantize_range_file": None,
}
_FORMATS = ("NHWC", "NCHW", "OIHW", "NONE")
_TYPES = ("float32", "int32", "float16", "int16", "uint8")
_PORT_KEYS = [
    f"{side}_{part}"
    for side in ("input", "output")
    for part in ("tensors", "shapes", "data_types", "data_formats")
]


@dataclass(frozen=True)
class Deployment:
    """One model of a deployment YAML, with its files found and their checksums verified."""

    inputs: Sequence[MaceTensor]
    outputs: Sequence[MaceTensor]
    runtime: str
    abis: Sequence[str]
    files: Mapping[str, Path | str]
    """The model's files, by their YAML keys. A str is a URL, which MACE's converter fetches."""
    sha256s: Mapping[str, str]
    rest: Mapping[str, Any]
    """The model's other keys, with those of its subgraph."""


def read_deployment(path: Path, name: str | None, mace_root: Path) -> Deployment:
    document = _document(path)
    models = document.get("models") if isinstance(document, dict) else None
    if not isinstance(models, dict) or not models:
        raise InputError(f"{path} has no `models`. Backend mace takes a MACE deployment YAML as its model.")
    models = {str(key): value for key, value in models.items()}
    if name is None and len(models) > 1:
        raise InputError(f"{path} has the models {', '.join(models)}. Choose one with the option model.")
    if (name := name or next(iter(models))) not in models:
        raise InputError(f"{path} has no model {name!r}. {suggest(name, models)}")
    where = f"{path}, model {name}:"
    keys = _flattened(models[name], where)
    for key in ("platform", "runtime", "model_file_path"):
        if key not in keys:
            raise InputError(f"{where} {key} is missing. Add it.")
    runtime = str(keys["runtime"]).lower()
    if (runtime := _RUNTIME_ALIASES.get(runtime, runtime)) not in RUNTIMES:
        raise InputError(f"{where} there is no runtime {runtime!r}. {suggest(runtime, RUNTIMES)}")
    files = {key: _locate(str(keys[key]), path.parent, mace_root) for key in _FILES if key in keys}
    taken = {*_PORT_KEYS, *_FILES, *_FILES.values(), "runtime"}
    return Deployment(
        inputs=_ports(keys, "input", where),
        outputs=_ports(keys, "output", where),
        runtime=runtime,
        abis=_words(document.get("target_abis")),
        files=files,
        sha256s={key: _verified(file, _FILES[key], keys, where) for key, file in files.items()},
        rest={key: value for key, value in keys.items() if key not in taken and "validation" not in key},
    )


def as_yaml(deployment: Deployment, name: str) -> str:
    """The deployment in the form that MACE's converter reads."""
    import yaml

    keys = {**deployment.rest, "runtime": deployment.runtime}
    for key, file in deployment.files.items():
        keys[key] = str(file)
        if checksum := _FILES[key]:
            keys[checksum] = deployment.sha256s[key]
    for side, ports in (("input", deployment.inputs), ("output", deployment.outputs)):
        keys[f"{side}_tensors"] = [port.name for port in ports]
        keys[f"{side}_shapes"] = [",".join(map(str, port.shape)) for port in ports]
        keys[f"{side}_data_types"] = [port.type for port in ports]
        keys[f"{side}_data_formats"] = [port.format for port in ports]
    subgraph = {key: keys.pop(key) for key in list(keys) if key.startswith(("input_", "output_", "check_"))}
    return yaml.safe_dump({"models": {name: {**keys, "subgraphs": [subgraph]}}}, sort_keys=False)


def _document(path: Path) -> Any:
    import yaml

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{path} uses the variable {match[1]}, which is not set. Set it.")
        return os.environ[match[1]]

    if path.suffix.lower() in (".onnx", ".pb", ".tflite", ".py") or path.is_dir():
        raise InputError(f"Backend mace takes a deployment YAML as its model. Write one that names {path}.")
    lines = [line for _, line in text.read_lines(path)]
    source = "\n".join(
        "" if line.lstrip()[:1] == "#" else re.sub(r"\$\{(\w+)\}", variable, line) for line in lines
    )
    try:
        return yaml.safe_load(source)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML. Fix it: {' '.join(str(error).split())}") from None


def _flattened(model: object, where: str) -> dict[str, Any]:
    subgraphs = model.get("subgraphs", [{}]) if isinstance(model, dict) else None
    if isinstance(subgraphs, dict):
        subgraphs = list(subgraphs.values())
    if not (
        isinstance(model, dict)
        and isinstance(subgraphs, list)
        and subgraphs
        and isinstance(subgraphs[0], dict)
    ):
        raise InputError(f"{where} it needs keys such as platform and runtime, and a list of subgraphs.")
    if len(subgraphs) > 1:
        raise InputError(f"{where} it has several subgraphs. Give each a deployment, and a test, of its own.")
    keys = {**model, **subgraphs[0], "subgraphs": None}
    return {str(key): value for key, value in keys.items() if value not in (None, "")}


def _words(value: object) -> list[str]:
    return [str(item).strip() for item in (value if isinstance(value, list) else [value]) if item is not None]


def _ports(keys: Mapping[str, Any], side: str, where: str) -> list[MaceTensor]:
    names = _words(keys.get(f"{side}_tensors"))
    if not names:
        raise InputError(f"{where} {side}_tensors is missing. List the names.")
    if any("," in name or not name for name in names) or len(set(map(file_name, names))) < len(names):
        raise InputError(
            f"{where} mace_run cannot tell the {side}_tensors {names} apart. It splits names at commas, and "
            "reads only their letters and digits. Rename them."
        )

    def column(part: str, choices: Sequence[str] = ()) -> list[str]:
        values = _words(keys.get(f"{side}_{part}")) or list(choices[:1])
        if choices and len(values) == 1:
            values *= len(names)
        if len(values) != len(names):
            raise InputError(f"{where} give one entry in {side}_{part} for each of {', '.join(names)}.")
        if not choices:
            return values
        known = {choice.lower(): choice for choice in choices}
        for value in values:
            if value.lower() not in known:
                raise InputError(f"{where} {side}_{part} has {value!r}. {suggest(value, choices)}")
        return [known[value.lower()] for value in values]

    shapes = []
    for shape in column("shapes"):
        # A shape written as a list reads the same.
        sizes = [size.strip() for size in shape.strip("[]").split(",")]
        if not all(re.fullmatch(r"[1-9][0-9]{0,8}", size) for size in sizes):
            raise InputError(f"{where} {side}_shapes has {shape!r}. Write sizes above 0, as in 1,224,224,3.")
        shapes.append([int(size) for size in sizes])
    columns = (names, shapes, column("data_types", _TYPES), column("data_formats", _FORMATS))
    return [MaceTensor(*row) for row in zip(*columns, strict=True)]


def _locate(value: str, folder: Path, mace_root: Path) -> Path | str:
    if value.startswith(("http://", "https://")):
        return value
    # MACE's own tools are run from its checkout, so existing files have paths that start there.
    places = [base / os.path.expanduser(value) for base in (folder, mace_root)]  # noqa: PTH111
    return model_files.locate(next(filter(os.path.exists, places), places[0]))


def _verified(file: Path | str, key: str | None, keys: Mapping[str, Any], where: str) -> str:
    if isinstance(file, Path) and model_files.files_of(file) != [file]:
        raise InputError(f"{where} {file} is not a single file, which MACE needs. Export it as one.")
    stated = str(keys.get(key or "", "")).strip().lower()
    actual = model_files.sha256_of(file) if isinstance(file, Path) else stated if key else file
    if key and not stated:
        raise InputError(f"{where} {key} is missing. Add the SHA-256 of {file}{actual and f': {actual}'}.")
    if key and stated != actual:
        raise InputError(
            f"{where} {file} has the SHA-256 {actual}, and {key} says {stated}. "
            "Restore the file, or update the checksum if the file was meant to change."
        )
    return actual
