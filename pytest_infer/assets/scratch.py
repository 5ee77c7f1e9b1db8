"""A folder that lasts for one run, and that the run's processes on one host share."""

from __future__ import annotations

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_infer.errors import InputError


class Scratch:
    """Each user holds a lock inside the folder. A folder with no held lock is removed.

    So the last process to leave cleans up, and the next run cleans up after one that was killed.
    """

    def __init__(self, cache: Path, run_id: str) -> None:
        self._runs = cache / "runs"
        self.folder = self._runs / run_id
        self._door = FileLock(cache / "runs.lock")
        self._presence = FileLock(self.folder / f"{uuid.uuid4().hex}.user", thread_local=False)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with self._door:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._presence.acquire()
                self._sweep()
        except OSError as error:
            raise InputError(
                f"The cache folder {cache} cannot be written: {error.strerror}. "
                "Choose another with --infer-cache=DIR."
            ) from None

    def close(self) -> None:
        self._presence.release()
        with suppress(OSError), self._door:
            self._sweep()

    def _sweep(self) -> None:
        for run in self._runs.iterdir():
            if not any(_is_held(lock) for lock in run.glob("*.user")):
                shutil.rmtree(run, ignore_errors=True)


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except (Timeout, PermissionError):
        return True
