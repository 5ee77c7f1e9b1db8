"""File locks on devices, so that two tests never compute on the same one."""

from __future__ import annotations

import errno
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from pytest_infer.errors import InputError

_POLL_S = 0.01
_NEW_FILE_S = 1
# A test that waits for a device says so this often at least. On a board, it asks every 0.1 s.
_WANTED_S = 0.3


@dataclass(frozen=True)
class DeviceRequest:
    """`count` devices of a kind, out of `candidates`."""

    kind: str
    candidates: tuple[str, ...]
    count: int = 1


def default_folder() -> Path:
    # TMPDIR often differs by user or by CI job, and every run on the host must find the same locks.
    return Path("/tmp" if os.name == "posix" else tempfile.gettempdir()) / "pytest-infer-leases"


class Lease:
    """The devices that one test holds.

    It cannot deadlock: devices of one kind are taken all at once or not at all, and kinds are taken
    in the order of their names.
    """

    def __init__(self, folder: Path, waiting: Callable[[str], None]) -> None:
        self.folder = folder
        self._waiting = waiting
        self._granted: dict[str, DeviceRequest] = {}
        self._locks: list[ExitStack] = []

    def take(self, request: DeviceRequest) -> tuple[str, ...]:
        """Waits for the devices. Asking again for a kind gives the same ones."""
        if request.kind not in self._granted:
            requests = [request]
            if any(kind > request.kind for kind in self._granted):
                requests += self._granted.values()
                self.release()
            try:
                self._make_folder()
                for each in sorted(requests, key=lambda each: each.kind):
                    self._granted[each.kind] = replace(each, candidates=self._wait_for(each))
            except OSError as error:
                raise InputError(
                    f"Devices cannot be locked in {self.folder}: {error.strerror}. Let every user write "
                    "there, or give all runs on this host the same --infer-lease-dir=DIR."
                ) from None
        return self._granted[request.kind].candidates

    def take_spare(self, request: DeviceRequest) -> bool:
        """Takes the devices only if they are free now and no test is waiting. See `is_wanted`."""
        with suppress(OSError):
            if not self.is_wanted(request.kind) and (devices := self._try_devices(request)):
                self._granted[request.kind] = replace(request, candidates=devices)
        return request.kind in self._granted

    def is_wanted(self, kind: str) -> bool:
        """True if a test is waiting for a device of this kind, so that spare ones must be given up."""
        with suppress(OSError):
            return abs(time.time() - self._wanted_file(kind).stat().st_mtime) < _WANTED_S
        return False

    def _wanted_file(self, kind: str) -> Path:
        return self.folder / f"{quote(kind, safe='')}.wanted"

    def _say_wanted(self, kind: str) -> None:
        with suppress(OSError):
            os.close(_open_for_every_user(self._wanted_file(kind)))
            os.utime(self._wanted_file(kind))

    def release(self) -> None:
        while self._locks:
            self._locks.pop().close()
        self._granted.clear()

    def _make_folder(self) -> None:
        with suppress(FileExistsError):
            self.folder.mkdir(parents=True)
            # Sticky, as /tmp is: every user can add a lock, and none can remove one that another holds.
            self.folder.chmod(0o1777)

    def _wait_for(self, request: DeviceRequest) -> tuple[str, ...]:
        # Only the head of the queue tries, so a test that wants several devices is not overtaken for ever.
        rivals = hashlib.sha256(repr(request.candidates).encode()).hexdigest()[:12]
        turn = None
        try:
            while True:
                turn = turn or self._try_lock(f"{request.kind}-queue-{rivals}")
                if turn and (devices := self._try_devices(request)):
                    return devices
                self._say_wanted(request.kind)
                self._waiting(f"waiting for a free {request.kind} device")
                time.sleep(_POLL_S)
        finally:
            if turn:
                turn.close()

    def _try_devices(self, request: DeviceRequest) -> tuple[str, ...]:
        held: dict[str, ExitStack] = {}
        for device in request.candidates:
            if lock := self._try_lock(f"{request.kind}-{device}"):
                held[device] = lock
            if len(held) == request.count:
                self._locks += held.values()
                return tuple(held)
        for lock in held.values():
            lock.close()
        return ()

    def _try_lock(self, name: str) -> ExitStack | None:
        """Gives None if the lock is taken. Closing the result releases the lock."""
        path = self.folder / f"{quote(name, safe='')}.lock"
        with ExitStack() as held, suppress(BlockingIOError, Timeout):
            if not _flock(path, held):
                held.enter_context(FileLock(path, timeout=0, mode=0o666, thread_local=False))
            return held.pop_all()
        return None


def _flock(path: Path, held: ExitStack) -> bool:
    """Locks the file as filelock does, or raises BlockingIOError. Returns False if the system has no flock.

    Some versions of filelock always open with O_CREAT. With fs.protected_regular, Linux refuses that for
    another user's file in a sticky folder.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    descriptor = _open_for_every_user(path)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.ENOSYS:
            return False
        raise
    # Closing alone would leave the lock with any process that a test forked.
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    # A cleaner of /tmp may have just removed the file, and a lock on a removed file excludes nobody.
    if os.fstat(descriptor).st_nlink == 0:
        raise BlockingIOError
    return True


def _open_for_every_user(path: Path) -> int:
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(PermissionError):
            os.fchmod(descriptor, 0o666)
        return descriptor
    try:
        # NFS needs a file that is open for writing. Other file systems also lock one that is not.
        with suppress(PermissionError):
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        raise BlockingIOError from None
    except PermissionError:
        # The user who has just made the file may not have set its mode yet.
        if abs(time.time() - path.stat().st_ctime) < _NEW_FILE_S:
            raise BlockingIOError from None
        raise
