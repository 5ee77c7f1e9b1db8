"""Copies of models in a folder, each named after its sha256.

A model of one file is kept as that file. One with external data, or that is a folder, is kept as a folder.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Set
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.results.schema import SHA256
from pytest_infer.storage import atomic

_MAX_PARCEL_BYTES = 10**9
_MAIN_FILE = "__model__"


def find(folder: Path, sha256: str) -> Path | None:
    """The model, verified, or None if it is not kept here."""
    place = folder / sha256
    if not os.path.lexists(place):
        return None
    path = place / _MAIN_FILE if (place / _MAIN_FILE).exists() else place
    try:
        problem = "" if model_files.sha256_of(model_files.locate(path)) == sha256 else "Its hash is wrong."
    except InputError as error:
        problem = str(error)
    if problem:
        raise InputError(
            f"The baseline's model {place} is damaged. {problem} Restore it, or delete it and save the "
            "baseline again."
        )
    return path


def keep(folder: Path, model: Path, sha256: str, put: Callable[[Path, Path], object] | None = None) -> None:
    """Copies a model in, whole or not at all. `put` copies one file; the default also flushes it."""
    if find(folder, sha256):
        return
    folder.mkdir(parents=True, exist_ok=True)
    partial = atomic.partial_in(folder)
    files = model_files.files_of(model)
    root = model if model.is_dir() else model.parent
    try:
        for file in files:
            name = _MAIN_FILE if file == model else file.relative_to(root)
            target = partial if files == [model] else partial / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (put or _copy)(file, target)
        try:
            partial.rename(folder / sha256)
        except OSError:
            # Another worker may have got there first.
            if not find(folder, sha256):
                raise
    finally:
        _remove(partial)


def stage(folder: Path, model: Path, sha256: str) -> None:
    """As `keep`, during a test. The copy is a scratch file until a save takes it."""
    try:
        keep(folder, model, sha256, shutil.copyfile)
    except OSError as error:
        raise InputError(
            f"The model cannot be copied to {folder} for the baseline: {error.strerror}. "
            "Make room, or choose another folder with --infer-cache=DIR."
        ) from None


def pack(folder: Path, sha256: str) -> dict[str, bytes] | None:
    """A kept model's files by name, to send to another host. None if it is too large."""
    place = folder / sha256
    files = [file for file in (place, *place.rglob("*")) if file.is_file()]
    if sum(file.stat().st_size for file in files) > _MAX_PARCEL_BYTES:
        return None
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def unpack(folder: Path, parcel: Mapping[str, bytes]) -> None:
    for name, content in parcel.items():
        parts = Path(name).parts
        if SHA256.fullmatch(parts[0]) and ".." not in parts and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def prune(folder: Path, needed: Set[str]) -> None:
    """Removes the models that are not needed, and what a killed copy left. Other files stay."""
    for path in list(folder.iterdir()) if folder.is_dir() else []:
        if atomic.is_partial(path):
            _remove(path)
        elif SHA256.fullmatch(path.name) and path.name not in needed:
            # Renamed first, so that a kill cannot leave half a folder under a model's name.
            _remove(path.rename(atomic.partial_in(folder)))


def link(source: Path, target: Path) -> None:
    """Takes a staged file, which nothing writes to again, without a second copy where the disk allows it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
    _flush(target)


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    _flush(target)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
