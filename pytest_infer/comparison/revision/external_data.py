"""Lets the other side load an ONNX file of its own whose external data is lent to it through a link."""

from __future__ import annotations

import hashlib
import tempfile
from pathlib import Path

from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.storage.cache import copy_files


def joined(model: Path) -> tuple[Path, list[Path]]:
    """A model that can be loaded, and the files that it is a copy of, if it is one.

    Runtimes refuse external data that links to another folder. The copy lies in the other side's temporary
    folder, so it does not outlast the run.
    """
    outline = read_outline(model) if model.is_file() else None
    files = {name: model.parent / name for name in (outline.external_data if outline else ())}
    homes = (model.parent.resolve(), model.resolve().parent)
    is_apart = any(not any(map(file.resolve().is_relative_to, homes)) for file in files.values())
    if not is_apart or any(
        ".." in Path(name).parts or Path(name).is_absolute() or not file.is_file()
        for name, file in files.items()
    ):
        return model, []
    files[model.name] = model
    name = hashlib.sha256(
        repr([(str(file.resolve()), file.stat().st_mtime_ns) for file in files.values()]).encode()
    )
    folder = Path(tempfile.gettempdir(), name.hexdigest()[:32])
    if not (folder / model.name).exists():
        copy_files(files, folder)
    return folder / model.name, list(files.values())
