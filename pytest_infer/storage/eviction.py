"""Lists the cache's entries, and removes those that no live run has claimed."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pytest_infer.storage import run_folder
from pytest_infer.storage.cache import RECORD

_NAME = re.compile(r"([0-9a-f]{32})(\.lock)?")


@dataclass(frozen=True)
class Stored:
    """A cache entry as found on disk, or the remains of a failed build or removal."""

    entry_dir: Path
    size_bytes: int
    used_s: float
    """When the entry was last made or read, or 0 if it is incomplete."""


def survey(folder: Path) -> list[Stored]:
    """Lists the entries, with the least recently used first."""
    found = [
        Stored(entry_dir, _size_bytes(entry_dir), _used_s(entry_dir)) for entry_dir in _entry_dirs(folder)
    ]
    return sorted(found, key=lambda stored: (stored.used_s, stored.entry_dir))


def clear(folder: Path) -> None:
    """Removes every unclaimed entry. Raises OSError if the cache cannot be written."""
    with run_folder.claims(folder) as is_claimed:
        for entry_dir in _entry_dirs(folder):
            if not is_claimed(entry_dir.name):
                _remove(entry_dir)


class Evictor:
    """Keeps a cache folder under a size limit."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._whole_sizes: dict[Path, int] = {}

    def trim(self) -> None:
        """Removes the least recently used entries until the rest fit. A read-only cache stays as it is."""
        with suppress(OSError):
            if self._excess_bytes(_entry_dirs(self._folder)) > 0:
                self._evict()

    def _evict(self) -> None:
        with run_folder.claims(self._folder) as is_claimed:
            # Another run may have made room while this one waited for the lock, so count again.
            entry_dirs = _entry_dirs(self._folder)
            excess_bytes = self._excess_bytes(entry_dirs)
            for entry_dir in sorted(
                (entry_dir for entry_dir in entry_dirs if not is_claimed(entry_dir.name)), key=_used_s
            ):
                if excess_bytes <= 0:
                    break
                size_bytes = self._size_bytes(entry_dir)
                excess_bytes -= size_bytes if _remove(entry_dir) else 0

    def _excess_bytes(self, entry_dirs: Sequence[Path]) -> int:
        return sum(map(self._size_bytes, entry_dirs)) - self._limit_bytes

    def _size_bytes(self, entry_dir: Path) -> int:
        # A complete entry never changes, so its size is remembered. A run may trim thousands of times.
        if entry_dir not in self._whole_sizes:
            if not _used_s(entry_dir):
                return _size_bytes(entry_dir)
            self._whole_sizes[entry_dir] = _size_bytes(entry_dir)
        return self._whole_sizes[entry_dir]


def _entry_dirs(folder: Path) -> list[Path]:
    """Lists only what the cache made, because the folder may also hold the user's files."""
    matches = [match for match in map(_NAME.fullmatch, os.listdir(folder)) if match]  # noqa: PTH208
    locked = {match[1] for match in matches if match[2]}
    unlocked = {match[1] for match in matches} - locked
    return [folder / name for name in (*locked, *(name for name in unlocked if _used_s(folder / name)))]


def _used_s(entry_dir: Path) -> float:
    try:
        return (entry_dir / RECORD).stat().st_mtime
    except OSError:
        return 0


def _size_bytes(entry_dir: Path) -> int:
    total = 0
    for root in (entry_dir, entry_dir.with_suffix(".draft")):
        for folder, _, names in os.walk(root):
            for name in names:
                with suppress(OSError):  # A running build may have removed the file.
                    total += Path(folder, name).lstat().st_size
    return total


def _remove(entry_dir: Path) -> bool:
    """Removes an entry. Returns False if it is being built or belongs to another user."""
    lock = entry_dir.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=0):
            # If this process is killed midway, the missing record stops readers from using the rest,
            # and the remaining lock file lets the next eviction find it.
            (entry_dir / RECORD).unlink(missing_ok=True)
            shutil.rmtree(entry_dir.with_suffix(".draft"), ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(entry_dir)
        lock.unlink(missing_ok=True)
    except OSError:
        return False
    return True
