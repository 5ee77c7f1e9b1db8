"""The board's side of a link. It leases devices, keeps files, and runs engine processes for one pytest.

A request is `{"id": n, "op": name, ...}`. Its answer has that id, and a `value` or an `error`.
"""

from __future__ import annotations

import os
import platform
import queue
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from pytest_infer.child.server import Message, describe
from pytest_infer.devices import machine
from pytest_infer.devices.allocator import DeviceAllocator
from pytest_infer.engine.boards.store import FileStore
from pytest_infer.engine.boards.wire import Wire
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.host import EngineHost
from pytest_infer.engine.launchers import Connection
from pytest_infer.engine.pool import ProcessKind
from pytest_infer.engine.progress import Progress
from pytest_infer.errors import InferError
from pytest_infer.settings import Settings


class _Abandoned(Exception):
    """pytest has cancelled the request, or does not want to wait for a device."""


class _Agent(Progress):
    """Answers requests in order, one `op_` method each. As the `Progress`, it is told of every wait."""

    def __init__(self, channel: Any, silence_s: float) -> None:
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._cancelled: set[int] = set()
        self._current, self._queues = 0, True
        self._connections: dict[int, Connection] = {}
        self._numbers = count()
        self._allocators: dict[str, DeviceAllocator] = {}
        self._scratch: Path | None = None
        self._wire = Wire(channel, silence_s, self._deliver, self._leave)

    def _leave(self, cause: str) -> NoReturn:
        """Removes the run's files and exits. The kernel then ends the engines and frees the leases."""
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)

    def _deliver(self, message: Message) -> None:
        if message["op"] == "cancel":
            self._cancelled.add(message["request"])
        self._requests.put(message)

    def tick(self) -> None:
        if self._current in self._cancelled:
            raise _Abandoned

    def waiting(self, text: str) -> None:
        self.tick()
        if not self._queues:
            raise _Abandoned

    def serve_until_answered(self) -> Message:
        """Serves requests until pytest answers a build's question, since it may send files first."""
        asker = self._current
        while True:
            message = self._requests.get()
            op, self._current = message.pop("op"), message.pop("id")
            if op not in ("answer", "cancel"):
                self._wire.send(self._answer(op, message))
            self._current = asker
            self.tick()
            if op == "answer":
                return dict(message["value"])

    def _answer(self, op: str, arguments: Message) -> bytes:
        number = self._current
        try:
            return Wire.encode({"id": number, "value": getattr(self, f"op_{op}")(**arguments)})
        except Exception as error:
            kind = type(error).__name__ if isinstance(error, InferError) else "EngineError"
            message = getattr(error, "reason", None) if kind == "BackendUnavailable" else None
            return Wire.encode(
                {"id": number, "error": kind, "message": message or describe(error)["message"]}
            )

    def op_start(self, cache_size_bytes: int, lease_dir: str | None, borrows_devices: bool) -> Message:
        settings = Settings(
            cache_size_bytes=cache_size_bytes, lease_dir=Path(lease_dir) if lease_dir else None
        )
        self._host = EngineHost(settings, uuid.uuid4().hex, self)
        self._scratch = self._host.scratch_folder
        if borrows_devices:
            self._host.lease_folder = self._scratch / "leases"
        self._store = FileStore(self._host.cache_folder, self._scratch, self._host.claim)
        return {"machine": machine.fingerprint(), "python": platform.python_version()}

    def op_stop(self) -> None:
        self._host.close()

    def _allocator(self, test: Message) -> DeviceAllocator:
        if test["key"] not in self._allocators:
            settings = Settings(threads=test["threads"], devices=test["devices"])
            self._allocators[test["key"]] = self._host.device_allocator(settings, test["backend"])
        return self._allocators[test["key"]]

    def op_devices(self, test: Message, backend: str, options: Message) -> Message:
        """Lists the devices that the test may use, and how many tests can run at once."""
        allocator = self._allocator(test)
        wanted, found = allocator.request_for(backend), self._host.inventory.devices(backend, test["threads"])
        at_once = allocator.tests_at_once(backend, options)
        return {
            "names": [name for name, lock in found.items() if lock in wanted.candidates],
            "at_once": at_once,
        }

    def op_place(self, test: Message, backend: str, options: Message, queues: bool) -> Message | None:
        self._queues = queues
        try:
            return asdict(self._allocator(test).place(backend, options))
        except _Abandoned:
            self._allocator(test).release()
            return None
        finally:
            self._queues = True

    def op_take_spare(self, test: Message, backend: str, options: Message) -> bool:
        return self._allocator(test).take_spare(backend, options)

    def op_is_wanted(self, test: Message, backend: str, options: Message) -> bool:
        return self._allocator(test).is_wanted(backend)

    def op_release(self, key: str) -> None:
        if allocator := self._allocators.pop(key, None):
            allocator.release()

    def op_take(self, kind: Message, project: Message | None, timeout_s: float, new: bool) -> int:
        environment = Environment()
        if project:
            paths = (*project["paths"], *environment.import_paths())
            environment = replace(environment, folder=project["folder"], fixed_paths=paths)
        number = next(self._numbers)
        self._connections[number] = self._host.pool.take(
            ProcessKind(**kind, environment=environment), timeout_s, new=new
        )
        return number

    def op_request(self, process: int, message: Message, doing: str, timeout_s: float) -> Any:
        self.tick()
        if message["op"] == "build":
            message["cache"] = str(self._host.cache_folder)
        return self._connections[process].request(message, doing, timeout_s, self._ask)

    def _ask(self, question: Message) -> Message:
        if "claim" in question:
            self._host.claim(question["claim"])
            return {}
        self._wire.send(Wire.encode({"id": self._current, "ask": question}))
        return self.serve_until_answered()

    def op_suspend(self, process: int) -> None:
        self._connections[process].suspend()

    def op_last_output(self, process: int) -> str:
        return self._connections[process].last_output()

    def op_give_back(self, process: int, rss_mb: float | None) -> None:
        self._host.pool.give_back(self._connections.pop(process), rss_mb)

    def op_discard(self, process: int) -> None:
        self._host.pool.discard(self._connections.pop(process))

    def op_lacking(self, digests: Sequence[str], transient: Sequence[str]) -> list[str]:
        return self._store.lacking(digests, transient)

    def op_write(self, sha256: str, content: bytes, offset: int, is_last: bool, transient: bool) -> None:
        self._store.write(sha256, content, offset, is_last, transient)

    def op_arrange(self, digests: Message, folders: Sequence[str], transient: Sequence[str]) -> str:
        return str(self._store.arrange(digests, folders, transient))

    def op_survey(self, path: str) -> Message:
        return self._store.survey(Path(path))

    def op_read(self, path: str, offset: int, size: int) -> bytes:
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(size)


def serve(channel: Any, silence_s: float) -> None:
    agent = _Agent(channel, silence_s)
    while True:
        agent.serve_until_answered()
