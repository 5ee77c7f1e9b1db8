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
    """An entry, or what a failed build or removal left of one."""

    home: Path
    size_bytes: int
    used_s: float
    """When it was last made or read. 0 if it is not whole."""


def survey(folder: Path) -> list[Stored]:
    """The least recently used comes first."""
    found = [Stored(home, _size_bytes(home), _used_s(home)) for home in _homes(folder)]
    return sorted(found, key=lambda stored: (stored.used_s, stored.home))


def clear(folder: Path) -> None:
    """Raises OSError if the cache cannot be written."""
    with run_folder.claims(folder) as is_claimed:
        for home in _homes(folder):
            if not is_claimed(home.name):
                _remove(home)


class Evictor:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._whole_sizes: dict[Path, int] = {}

    def trim(self) -> None:
        """Removes the least recently used entries until the rest fit. A read-only cache stays as it is."""
        with suppress(OSError):
            if self._excess_bytes(_homes(self._folder)) > 0:
                self._evict()

    def _evict(self) -> None:
        with run_folder.claims(self._folder) as is_claimed:
            # Counted again, since another run may have made room meanwhile.
            homes = _homes(self._folder)
            excess_bytes = self._excess_bytes(homes)
            for home in sorted((home for home in homes if not is_claimed(home.name)), key=_used_s):
                if excess_bytes <= 0:
                    break
                size_bytes = self._size_bytes(home)
                excess_bytes -= size_bytes if _remove(home) else 0

    def _excess_bytes(self, homes: Sequence[Path]) -> int:
        return sum(map(self._size_bytes, homes)) - self._limit_bytes

    def _size_bytes(self, home: Path) -> int:
        # A whole entry never changes, so a run of thousands of builds need not walk each one every time.
        if home not in self._whole_sizes:
            if not _used_s(home):
                return _size_bytes(home)
            self._whole_sizes[home] = _size_bytes(home)
        return self._whole_sizes[home]


def _homes(folder: Path) -> list[Path]:
    """Only what the cache made: the folder may hold the user's files too."""
    matches = [match for match in map(_NAME.fullmatch, os.listdir(folder)) if match]  # noqa: PTH208
    locked = {match[1] for match in matches if match[2]}
    unlocked = {match[1] for match in matches} - locked
    return [folder / name for name in (*locked, *(name for name in unlocked if _used_s(folder / name)))]


def _used_s(home: Path) -> float:
    try:
        return (home / RECORD).stat().st_mtime
    except OSError:
        return 0


def _size_bytes(home: Path) -> int:
    total = 0
    for root in (home, home.with_suffix(".draft")):
        for folder, _, names in os.walk(root):
            for name in names:
                with suppress(OSError):  # A build at work removes files.
                    total += Path(folder, name).lstat().st_size
    return total


def _remove(home: Path) -> bool:
    """False if it is being made, or is another user's."""
    lock = home.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=0):
            # The record goes first and the lock last, so what a kill leaves is never read, and is found.
            (home / RECORD).unlink(missing_ok=True)
            shutil.rmtree(home.with_suffix(".draft"), ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(home)
        lock.unlink(missing_ok=True)
    except OSError:
        return False
    return True
