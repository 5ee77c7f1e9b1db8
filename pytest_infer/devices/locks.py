"""File locks on devices, so that two tests never compute on the same one."""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from pytest_infer.errors import InputError

_POLL_S = 0.01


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
        self._folder = folder
        self._waiting = waiting
        self._granted: dict[str, DeviceRequest] = {}
        self._locks: list[BaseFileLock] = []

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
                    f"Devices cannot be locked in {self._folder}: {error.strerror}. Let every user write "
                    "there, or give all runs on this host the same --infer-lease-dir=DIR."
                ) from None
        return self._granted[request.kind].candidates

    def release(self) -> None:
        while self._locks:
            self._locks.pop().release()
        self._granted.clear()

    def _make_folder(self) -> None:
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            # Not sticky: Linux refuses to open another user's file for writing in a sticky folder.
            self._folder.chmod(0o777)

    def _wait_for(self, request: DeviceRequest) -> tuple[str, ...]:
        # Only the head of the queue tries, so a test that wants several devices is not overtaken for ever.
        rivals = hashlib.sha256(repr(request.candidates).encode()).hexdigest()[:12]
        turn = None
        try:
            while True:
                turn = turn or self._try_lock(f"{request.kind}-queue-{rivals}")
                if turn and (devices := self._try_devices(request)):
                    return devices
                self._waiting(f"waiting for a free {request.kind} device")
                time.sleep(_POLL_S)
        finally:
            if turn:
                turn.release()

    def _try_devices(self, request: DeviceRequest) -> tuple[str, ...]:
        held: dict[str, BaseFileLock] = {}
        for device in request.candidates:
            if lock := self._try_lock(f"{request.kind}-{device}"):
                held[device] = lock
            if len(held) == request.count:
                self._locks += held.values()
                return tuple(held)
        for lock in held.values():
            lock.release()
        return ()

    def _try_lock(self, name: str) -> BaseFileLock | None:
        lock = FileLock(self._folder / f"{quote(name, safe='')}.lock", mode=0o666, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock
