"""Finds a model's files on this machine, and digests their content."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.models import hub
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.storage.file_version import version_of
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer

_CHUNK_BYTES = 1 << 20
_NOT_CONTENT = {"__pycache__", ".git"}


def locate(path: Path | str) -> Path:
    """The model's file or folder, downloaded first if it is a hub path."""
    if isinstance(path, str) and path.startswith(hub.SCHEME):
        path = hub.download(path)
    path = Path(path).absolute()
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises if a parent folder is not readable.
        _check_file(path, f"The model {path}")
    return path


def files_of(path: Path) -> list[Path]:
    """The model's file first, then its ONNX external data. For a folder, the files under it."""
    if path.is_dir():
        files = (file for file in path.rglob("*") if _NOT_CONTENT.isdisjoint(file.relative_to(path).parts))
        return sorted(file for file in files if file.is_file())
    outline = read_outline(path)
    data_files = [path.parent / location for location in outline.external_data] if outline else []
    # A linked model, as in the hub's cache, may keep its data beside the file that it links to.
    homes = (path.parent.resolve(), path.resolve().parent)
    for file in data_files:
        subject = f"{file}, the external data of {path.name},"
        _check_file(file, subject)
        if not any(file.resolve().is_relative_to(home) for home in homes):
            raise InputError(f"{subject} links to outside the model's folder. Put the file itself there.")
    return [path, *data_files]


def sha256_of(path: Path) -> str:
    """A model's digest. For a single file it is the plain SHA-256. For several, their names count too."""
    files = files_of(path)
    if files == [path]:
        return file_sha256(path)
    root = path if path.is_dir() else path.parent
    digest = hashlib.sha256()
    for file in files:
        # The main file's name is left out, so that renaming a model does not change its digest.
        name = "" if file == path else file.relative_to(root).as_posix()
        digest.update(os.fsencode(f"{name}\0{file_sha256(file)}\0"))
    return digest.hexdigest()


def _check_file(path: Path, subject: str) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{subject} does not exist. {_near_names(path)}") from None
    except OSError as error:
        raise InputError(f"{subject} cannot be read: {error.strerror}.") from error
    if not start:
        raise InputError(f"{subject} is empty. Export or download it again.")
    if start == LFS_POINTER:
        raise lfs_pointer(subject)


def _near_names(path: Path) -> str:
    import difflib

    if path.is_symlink():
        return f"It is a link to {path.readlink()}, which is missing."
    missing = path
    while not missing.parent.is_dir():
        missing = missing.parent
    try:
        names = [entry.name for entry in missing.parent.iterdir()]
    except OSError:
        names = []
    if near := difflib.get_close_matches(missing.name, names, cutoff=0.7):
        return f"Did you mean {' or '.join(map(repr, near))} in {missing.parent}?"
    return (
        f"Nothing in {missing.parent} is similar. In a test, relative paths start at the test file's folder."
    )


def file_sha256(path: Path) -> str:
    try:
        return _memoised_sha256(path, version) if (version := version_of(path)) else _read_sha256(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


@functools.cache
def _memoised_sha256(path: Path, version: tuple[int, ...]) -> str:
    return _read_sha256(path)


def _read_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
