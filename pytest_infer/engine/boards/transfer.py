"""Sends files to a board and fetches its builds, each only if the other side lacks its content."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from pytest_infer.engine.boards.link import Link
from pytest_infer.errors import EngineError
from pytest_infer.models import model_files
from pytest_infer.storage.cache import Cache

_CHUNK_BYTES = 1 << 20
# This many chunks may be unconfirmed, which keeps the link busy and bounds the board's memory.
_WINDOW = 8


class Transfer:
    """The files of one link. `show` is told of progress."""

    def __init__(self, link: Link, cache: Cache, show: Callable[[str], None]) -> None:
        self._link, self._cache, self._show = link, cache, show
        self._roots: dict[PurePosixPath, Path] = {}

    def send(
        self, files: Sequence[Path], folders: Sequence[Path], transient: Collection[Path] = ()
    ) -> Callable[[Path], str]:
        """Copies them, in their places relative to each other. Returns what gives a path's copy.

        Those of the files that are `transient` leave the board when the run ends.
        """
        root = Path(os.path.commonpath([*folders, *(file.parent for file in files)]))
        digests = {file.relative_to(root).as_posix(): model_files.file_sha256(file) for file in files}
        names = {sha256: name for name, sha256 in digests.items()}
        leaving = [digests[file.relative_to(root).as_posix()] for file in transient]
        for sha256 in self._link.call("lacking", "looking for files", digests=list(names), transient=leaving):
            self._send_file(root / names[sha256], sha256, transient=sha256 in leaving)
        relative = sorted(folder.relative_to(root).as_posix() for folder in folders)
        theirs = PurePosixPath(
            self._link.call("arrange", "storing files", digests=digests, folders=relative, transient=leaving)
        )
        self._roots[theirs] = root
        return lambda path: str(theirs / path.relative_to(root).as_posix())

    def _send_file(self, path: Path, sha256: str, *, transient: bool) -> None:
        doing, size = f"sending {path.name}", path.stat().st_size
        unconfirmed: deque[int] = deque()
        with path.open("rb") as file:
            for offset in range(0, max(size, 1), _CHUNK_BYTES):
                self._show(f"{doing}: {offset / max(size, 1):.0%}")
                chunk = {"content": file.read(_CHUNK_BYTES), "is_last": offset + _CHUNK_BYTES >= size}
                unconfirmed.append(
                    self._link.post("write", sha256=sha256, offset=offset, transient=transient, **chunk)
                )
                while len(unconfirmed) > (0 if chunk["is_last"] else _WINDOW):
                    self._link.wait(unconfirmed.popleft(), doing)

    def original(self, path: str) -> Path | None:
        """The file here that a path on the board is a copy of."""
        theirs = PurePosixPath(path)
        root = next((each for each in (theirs, *theirs.parents) if each in self._roots), None)
        return self._roots[root] / theirs.relative_to(root) if root else None

    def fetch(self, built: str) -> Path:
        """A build's files here, where baselines and reports are made."""
        if ours := self.original(built):
            return ours
        found = self._link.call("survey", "listing a build", path=built)
        root = PurePosixPath(found["root"])
        entry = self._cache.entry(
            {"built on a board": found["files"]}, partial(self._fill, root, found["files"])
        )
        return entry.folder / PurePosixPath(built).relative_to(root)

    def _fill(self, root: PurePosixPath, files: Mapping[str, tuple[str, int]], folder: Path) -> None:
        for name, (sha256, size) in files.items():
            target, doing = folder / name, f"fetching {name}"
            if not target.resolve().is_relative_to(folder.resolve()):
                raise EngineError(f"The board's build names {name}, which is outside its own folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                for offset in range(0, size, step := _WINDOW * _CHUNK_BYTES):
                    self._show(f"{doing}: {offset / size:.0%}")
                    file.write(
                        self._link.call("read", doing, path=str(root / name), offset=offset, size=step)
                    )
            if model_files.file_sha256(target) != sha256:
                raise EngineError(
                    f"{name} changed on the board while it was being fetched. Run the test again."
                )
