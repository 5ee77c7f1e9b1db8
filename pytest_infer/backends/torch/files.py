"""Tells PyTorch's files apart by their content, since a baseline keeps them under a digest."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from pytest_infer.errors import InputError


def format_of(path: Path) -> Literal["pt2", "torchscript"]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, IsADirectoryError):
        names = set()
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        raise InputError(
            f"{path} was written by torch.save, so it holds no graph to run. Write a function that makes "
            "the module and loads these weights, and give that function as model=."
        )
    raise InputError(
        f"{path} is neither a .pt2 nor a TorchScript file, or it is cut short. PyTorch runs those, or a "
        "function or class that returns an nn.Module."
    )


def require_safetensors(folder: Path) -> None:
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise InputError(
            "This model's folder has no config.json, or no .safetensors file, and pickled weights are never "
            "loaded. Save it with save_pretrained(), or name its ONNX file."
        )
