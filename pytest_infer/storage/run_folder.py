"""A folder that lasts for one run, and that the run's processes on one host share.

It also holds the run's claims on cache entries. They are files, so they outlive the child that built an
entry, and they lapse with the folder when the run's last process ends or is killed.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_infer.errors import InputError

_RUNS = "runs"
_RUNS_LOCK = "runs.lock"
# Nothing else is swept: the cache may be a folder where the user keeps "runs" of their own.
_RUN_SUFFIX = ".infer-run"
_CLAIMS = "claims"


class RunFolder:
    """Each user holds a lock inside the folder. A folder with no held lock is removed.

    So the last process to leave cleans up, and the next run cleans up after one that was killed.
    Where the cache cannot be written, the folder is among the system's temporary files.
    """

    def __init__(self, cache: Path, run_id: str) -> None:
        self._cache = cache
        self._reading: ExitStack | None = None
        name = hashlib.sha256(os.fsencode(run_id)).hexdigest()[:32] + _RUN_SUFFIX
        try:
            self._enter(cache, name)
        except OSError as error:
            try:
                self._enter(_private_temporary_folder(), name)
            except OSError:
                raise InputError(
                    f"The cache folder {cache} cannot be written: {error.strerror}. "
                    "Choose another with --infer-cache=DIR."
                ) from None

    def _enter(self, root: Path, name: str) -> None:
        self._root = root
        self.folder = root / _RUNS / name
        self._presence = FileLock(self.folder / f"{uuid.uuid4().hex}.user", thread_local=False)
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / _RUNS_LOCK):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._presence.acquire()
            _sweep(root)

    def claim(self, entry: str) -> None:
        """Keeps this cache entry, made or not, from being removed until the run ends."""
        if self._root == self._cache:
            with suppress(OSError), FileLock(self._root / _RUNS_LOCK):
                (self.folder / _CLAIMS).mkdir(exist_ok=True)
                (self.folder / _CLAIMS / entry).touch()
                return
        # A run that cannot write still can lock, and so claims every entry against those who can.
        if self._reading is None:
            self._reading = ExitStack()
            self._reading.enter_context(_folder_lock(self._cache, shared=True))

    def close(self) -> None:
        if self._reading:
            self._reading.close()
        self._presence.release()
        with suppress(OSError), FileLock(self._root / _RUNS_LOCK):
            _sweep(self._root)


@contextmanager
def claims(cache: Path) -> Iterator[Callable[[str], bool]]:
    """Gives a test of whether a live run has claimed an entry. New claims wait until the block ends."""
    with FileLock(cache / _RUNS_LOCK), _folder_lock(cache, shared=False) as alone:
        claimed = {claim.name for run in _sweep(cache) for claim in run.glob(f"{_CLAIMS}/*")}
        yield lambda entry: entry in claimed or not alone


def _sweep(root: Path) -> list[Path]:
    """Removes the folders of dead runs, and returns those of the live ones."""
    live = []
    for run in root.glob(f"{_RUNS}/*{_RUN_SUFFIX}"):
        if any(_is_held(lock) for lock in run.glob("*.user")):
            live.append(run)
        else:
            shutil.rmtree(run, ignore_errors=True)
    return live


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except (Timeout, PermissionError):
        return True


@contextmanager
def _folder_lock(folder: Path, *, shared: bool) -> Iterator[bool]:
    """A shared lock waits. The other kind gives False if the folder has a shared one."""
    granted = True
    with ExitStack() as stack:
        # filelock has no shared lock that needs no writing.
        if sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Any other is a missing folder, or a file system with no such lock.
                granted = not isinstance(error, BlockingIOError)
        yield granted


def _private_temporary_folder() -> Path:
    user = os.geteuid() if hasattr(os, "geteuid") else 0
    folder = Path(tempfile.gettempdir(), f"pytest-infer-of-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} is another user's")
    return folder
