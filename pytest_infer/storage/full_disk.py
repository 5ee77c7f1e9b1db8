"""Recognises a full disk, and names the folder that needs room."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.errors import InputError, causes

_NO_ROOM_BYTES = 1 << 20


@dataclass(frozen=True)
class Folder:
    """A folder that the plugin writes to, with what a message calls it and the setting that moves it."""

    title: str
    path: Path
    setting: str

    def unwritable(self, error: BaseException) -> InputError:
        return InputError(
            f"Cannot write to {self.title} {self.path}: {getattr(error, 'strerror', None) or error}. "
            f"Make it writable with room to spare, or choose another folder with {self.setting}."
        )

    def free_bytes(self) -> float:
        try:
            return shutil.disk_usage(self.path).free
        except OSError:
            return float("inf")


@contextmanager
def explained(folder: Folder) -> Iterator[None]:
    """For work that writes only to this folder."""
    try:
        yield
    except OSError as error:
        raise explain(error, folder) or error from None


def raise_if_reported(output: str) -> None:
    """Raises the OSError for a lack of room, if another program's output reports one."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number).lower() in output.lower():
            raise OSError(number, os.strerror(number))


def cache_folder(path: Path, setting: str = "--infer-cache=DIR") -> Folder:
    return Folder("the cache", path, setting)


def temporary_folder() -> Folder:
    # gettempdir() writes a file to try each folder, and so raises when they are all full.
    path = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"
    return Folder("the temporary folder", Path(path).absolute(), "TMPDIR=DIR")


def explain(error: BaseException, *folders: Folder, by_name_only: bool = False) -> InputError | None:
    """The error to show if `error` came from a lack of room in one of the folders.

    A failed write seldom names its file. The folder with the least room is then taken to be the one, unless
    `by_name_only` says that the code may have written anywhere.
    """
    failures = [cause for cause in causes(error) if isinstance(cause, OSError)]
    full = next((each for each in failures if each.errno in (errno.ENOSPC, errno.EDQUOT)), None)
    if full and isinstance(name := full.filename2 or full.filename, str | Path):
        holders = [folder for folder in folders if Path(name).absolute().is_relative_to(folder.path)]
        return max(holders, key=lambda folder: len(folder.path.parts)).unwritable(full) if holders else None
    if by_name_only:
        return None
    fullest = min(folders, key=Folder.free_bytes)
    if full:
        return fullest.unwritable(full)
    # numpy reports a short write with no error number.
    if any(each.errno is None for each in failures) and fullest.free_bytes() < _NO_ROOM_BYTES:
        return fullest.unwritable(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    return None
