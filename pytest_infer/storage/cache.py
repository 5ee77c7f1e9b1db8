"""Slow builds, kept on disk by content and shared between processes and runs.

An entry is `<digest of its key>/`, with `entry.json` and the folder `files/`. It is built under another
name and renamed when complete, so reading needs no lock and works in a read-only cache. The modification
time of `entry.json` records when the entry was last used. Only its user can enter an entry.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.settings import secrets
from pytest_infer.storage import full_disk, private

RECORD = "entry.json"
_ENTRY_NAME = "[0-9a-f]" * 32


def default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "pytest-infer"


def make_private(folder: Path) -> None:
    """Makes the cache's folder, and closes what an earlier release left open to other users.

    A folder that the user chose and made keeps its mode, since it may hold their own files too.
    """
    private.make(folder)
    with suppress(RuntimeError):  # The user may have no home folder.
        if folder.absolute() == default_folder():
            private.restrict(folder)
    for entry_dir in folder.glob(_ENTRY_NAME):
        if os.path.exists(entry_dir / RECORD):  # noqa: PTH110 - Path.exists raises for another user's.
            private.restrict(entry_dir)


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Copies each file to its relative name in `folder`. The copies are writable, and never links."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


@dataclass(frozen=True)
class Entry:
    """A finished build in the cache."""

    folder: Path
    build_ms: float
    """How long the build took, even if an earlier run made it."""
    reused: bool


class Cache:
    """A folder of builds, each found by its key and made only once.

    `setting` is what an error tells the user to change. `claim` is called with an entry's name before the
    entry is read or made, so that the run can protect it from eviction.
    """

    def __init__(
        self, folder: Path, setting: str = "--infer-cache=DIR", claim: Callable[[str], object] | None = None
    ) -> None:
        self.folder = Path(folder).absolute()
        self._named = full_disk.cache_folder(self.folder, setting)
        self._claim = claim

    def entry(
        self, key: Mapping[str, object], make: Callable[[Path], object], *, in_place: bool = False
    ) -> Entry:
        """The entry for a key of JSON values. If it is missing, `make` fills a folder, which is renamed.

        With `in_place` the folder has its final name from the start, for builds that embed their path. The
        record is written last, so an unfinished entry still counts as missing.
        """
        key_json = json.dumps(dict(key), sort_keys=True)
        entry_dir = self._place_of(key_json)
        if os.path.lexists(entry_dir) and not os.access(entry_dir, os.X_OK):
            # Another user of this folder has built the same.
            entry_dir = self._place_of(f"{key_json} of {private.user_id()}")
        if self._claim:
            self._claim(entry_dir.name)
        if found := _read(entry_dir):
            with suppress(OSError):
                os.utime(entry_dir / RECORD)
            return found

        from filelock import FileLock

        lock = FileLock(entry_dir.with_suffix(".lock"))
        try:
            private.make(self.folder)
            lock.acquire()
        except (OSError, NotImplementedError) as error:
            raise self._named.unwritable(error) from error
        try:
            return _read(entry_dir) or self._make(entry_dir, key_json, make, in_place)
        finally:
            lock.release()

    def _place_of(self, text: str) -> Path:
        return self.folder / hashlib.sha256(text.encode()).hexdigest()[:32]

    def _make(self, entry_dir: Path, key_json: str, make: Callable[[Path], object], in_place: bool) -> Entry:
        draft = entry_dir if in_place else entry_dir.with_suffix(".draft")
        files = draft / "files"
        in_make = is_done = False
        try:
            self._remove_abandoned_drafts(besides=draft)
            for leftover in (draft, entry_dir):
                shutil.rmtree(leftover, ignore_errors=True)
            private.make(draft)
            files.mkdir()
            started_s, in_make = time.perf_counter(), True
            make(files)
            build_ms, in_make = (time.perf_counter() - started_s) * 1000, False
            key = secrets.struck(secrets.masked(json.loads(key_json)))
            record = {"key": key, "build_ms": build_ms, "sizes": _sizes(files)}
            (draft / RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
            draft.rename(entry_dir)
            is_done = True
        except Exception as error:
            if isinstance(error, OSError) and not in_make:
                raise self._named.unwritable(error) from error
            # Quantisers and other tools also write to the temporary folder.
            if explained := full_disk.explain(error, self._named, full_disk.temporary_folder()):
                raise explained from None
            raise
        finally:
            if not is_done:
                shutil.rmtree(draft, ignore_errors=True)
        return Entry(entry_dir / "files", build_ms, reused=False)

    def _remove_abandoned_drafts(self, besides: Path) -> None:
        from filelock import FileLock

        for draft in set(self.folder.glob(f"{_ENTRY_NAME}.draft")) - {besides}:
            try:
                with FileLock(draft.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(draft, ignore_errors=True)
            except OSError:  # The build is still running, or the draft belongs to another user.
                continue


def _read(entry_dir: Path) -> Entry | None:
    """The entry, or None if it is absent or damaged, as it can be after a clean-up or a power cut."""
    files = entry_dir / "files"
    try:
        record = json.loads((entry_dir / RECORD).read_text(encoding="utf-8"))
        sizes = record["sizes"].items()
        whole = files.is_dir() and all((files / name).stat().st_size == size for name, size in sizes)
        return Entry(files, float(record["build_ms"]), reused=True) if whole else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
