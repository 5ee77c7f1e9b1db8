"""A folder that lasts for one run, and that the run's processes on one machine share.

It also holds the run's claims on cache entries. A claim is a file, so it outlives the child process that
built the entry. Claims expire with the folder, when the run's last process ends or is killed.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_infer.errors import InputError
from pytest_infer.storage import full_disk, private
from pytest_infer.storage.cache import make_private
from pytest_infer.storage.folder_lock import folder_lock

_RUNS = "runs"
_RUNS_LOCK = "runs.lock"
# Only folders with this suffix are removed, because the user may keep a "runs" folder in the same place.
_RUN_SUFFIX = ".infer-run"
_CLAIMS = "claims"


class RunFolder:
    """The private, temporary folder of one run. Processes that give the same `run_id` share it.

    Each process holds a lock inside the folder, and a folder with no held lock is removed. So the last
    process to leave cleans up, and the next run cleans up after one that was killed. If the cache is
    read-only, the folder is made among the system's temporary files.
    """

    def __init__(self, cache: Path, run_id: str) -> None:
        self._cache = cache
        self._shared_lock: ExitStack | None = None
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
        make_private(root)
        with FileLock(root / _RUNS_LOCK):
            private.make(self.folder)
            self._presence.acquire()
            _remove_dead_runs(root)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a full disk into an error that names the folder in which this one was made."""
        try:
            yield
        except OSError as error:
            in_cache = self._root == self._cache
            parent = (
                full_disk.cache_folder(self._cache.absolute()) if in_cache else full_disk.temporary_folder()
            )
            if explained := full_disk.explain(error, parent):
                raise explained from None
            raise

    def claim(self, entry: str) -> None:
        """Protects a cache entry from eviction until the run ends. The entry need not exist yet."""
        if self._root == self._cache:
            with suppress(OSError), FileLock(self._root / _RUNS_LOCK):
                (self.folder / _CLAIMS).mkdir(exist_ok=True)
                (self.folder / _CLAIMS / entry).touch()
                return
        # A read-only run cannot write claim files. Its shared lock blocks all eviction instead.
        if self._shared_lock is None:
            self._shared_lock = ExitStack()
            self._shared_lock.enter_context(folder_lock(self._cache, shared=True))

    def close(self) -> None:
        if self._shared_lock:
            self._shared_lock.close()
        self._presence.release()
        with suppress(OSError), FileLock(self._root / _RUNS_LOCK):
            _remove_dead_runs(self._root)


@contextmanager
def claims(cache: Path) -> Iterator[Callable[[str], bool]]:
    """Yields a function that tells if a live run has claimed an entry. New claims wait meanwhile."""
    with FileLock(cache / _RUNS_LOCK), folder_lock(cache, shared=False) as alone:
        claimed = {claim.name for run in _remove_dead_runs(cache) for claim in run.glob(f"{_CLAIMS}/*")}
        yield lambda entry: entry in claimed or not alone


def _remove_dead_runs(root: Path) -> list[Path]:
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


def _private_temporary_folder() -> Path:
    user = private.user_id()
    folder = Path(tempfile.gettempdir(), f"pytest-infer-of-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} belongs to another user")
    return folder
