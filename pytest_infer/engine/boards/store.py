"""The files that a board has been sent, each under the digest of its content.

They are kept in its cache. Transient ones are kept in the run's folder instead, and go with it.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.errors import EngineError, InferError
from pytest_infer.models import model_files
from pytest_infer.storage import full_disk
from pytest_infer.storage.cache import Cache

_SETTING = "//env:XDG_CACHE_HOME=DIR in the board's spec"
_CONTENT = "content"


class _Absent(InferError):
    pass


def _absent(folder: Path) -> None:
    raise _Absent


class FileStore:
    """`claim` keeps an entry of the cache from eviction for this run."""

    def __init__(self, cache: Path, scratch: Path, claim: Callable[[str], None]) -> None:
        self._cache, self._scratch = Cache(cache, _SETTING, claim), scratch
        self._transient = Cache(scratch / "sent", _SETTING)
        self._named = full_disk.cache_folder(cache, _SETTING)

    def _file(
        self, sha256: str, make: Callable[[Path], object] = _absent, *, transient: bool = False
    ) -> Path:
        cache = self._transient if transient else self._cache
        return cache.entry({"sent file": sha256}, make).folder / _CONTENT

    def lacking(self, digests: Sequence[str], transient: Sequence[str]) -> list[str]:
        lacking = []
        for sha256 in digests:
            try:
                self._file(sha256, transient=sha256 in transient)
            except _Absent:
                lacking.append(sha256)
        return lacking

    def write(self, sha256: str, content: bytes, offset: int, is_last: bool, transient: bool) -> None:
        """A file enters the cache only when it is whole, so a cut link leaves nothing half written there."""
        part = self._scratch / sha256
        try:
            with part.open("r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(content)
        except OSError as error:
            part.unlink(missing_ok=True)
            raise self._named.unwritable(error) from None
        if is_last:
            if model_files.file_sha256(part) != sha256:
                raise EngineError("A file changed while it was being sent. Run the test again.")
            self._file(sha256, lambda folder: shutil.move(str(part), folder / _CONTENT), transient=transient)
            part.unlink(missing_ok=True)

    def arrange(self, digests: Mapping[str, str], folders: Sequence[str], transient: Sequence[str]) -> Path:
        """A folder that has each of these files under its relative name, and these subfolders."""

        def make(root: Path) -> None:
            for name in folders:
                (root / name).mkdir(parents=True, exist_ok=True)
            for name, sha256 in digests.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                # ONNX refuses external data that has other names too, and code may write to its files.
                place = os.link if len(digests) == 1 else shutil.copyfile
                place(self._file(sha256, transient=sha256 in transient), root / name)

        cache = self._transient if transient else self._cache
        return cache.entry({"sent files": dict(digests), "folders": list(folders)}, make).folder

    def survey(self, built: Path) -> dict[str, Any]:
        """Lists what a build made here. Its files join the store, so that they need never be sent back."""
        root = built if built.is_dir() else built.parent
        files = {}
        for file in model_files.files_of(built):
            sha256 = model_files.file_sha256(file)
            self._file(sha256, partial(_link_into, file))
            files[file.relative_to(root).as_posix()] = [sha256, file.stat().st_size]
        return {"root": str(root), "files": files}


def _link_into(file: Path, folder: Path) -> None:
    try:
        os.link(file, folder / _CONTENT)
    except OSError:
        shutil.copyfile(file, folder / _CONTENT)
