"""Keeps idle engine processes for the next case, since starting one costs more than most loads."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pytest_infer.backends import registry
from pytest_infer.child.server import PROTOCOL
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.launchers import Connection, Launcher
from pytest_infer.errors import EngineCrashed, EngineError, InferError, OutOfMemory

_MAX_IDLE = 4
_MAX_GROWTH_MB = 32
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class ProcessKind:
    """What an engine process is for. Processes of one kind are interchangeable."""

    backend: str
    threads: int
    purpose: str
    """Separates work that leaves state in a process: builds, and each file of a user's code."""
    environment: Environment = field(default_factory=Environment)


class Pool(Protocol):
    """The engine processes of this machine, or of a board."""

    def take(self, kind: ProcessKind, timeout_s: float, *, new: bool = False) -> Connection: ...

    def give_back(self, connection: Connection, rss_mb: float | None = None) -> None: ...

    def discard(self, connection: Connection) -> None: ...


@dataclass
class _Pooled:
    key: object
    reusable: bool
    idle_rss_mb: float | None = None
    """Its memory after it first unloaded an engine."""


class ProcessPool:
    """Hands out connections to engine processes, and starts a process when no idle one fits."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._idle: list[Connection] = []
        self._pooled: dict[Connection, _Pooled] = {}

    def take(self, kind: ProcessKind, timeout_s: float, *, new: bool = False) -> Connection:
        """Gives an idle process or starts one. With `new`, it has never loaded anything, and is not kept."""
        variables = kind.environment.variables(kind.threads)
        # A test that changes a variable, the folder or sys.path expects its engine to see that.
        key = (kind, variables, Path.cwd(), kind.environment.import_paths())
        for idle in reversed(self._idle):
            if not new and self._pooled[idle].key == key and idle.usable:
                self._idle.remove(idle)
                idle.forget_output()
                return idle
        connection = self._launcher.launch(kind.environment, variables)
        if connection.isolated:
            self._pooled[connection] = _Pooled(key, reusable=not new)
        try:
            _start(connection, kind, max(timeout_s, _START_TIMEOUT_S))
        except BaseException as error:
            self.discard(connection)
            if (python := kind.environment.python) and isinstance(error, InferError):
                failure = type(error) if isinstance(error, EngineCrashed | OutOfMemory) else EngineError
                raise failure(
                    f"{python} cannot run backend {kind.backend}. --infer-baseline-python must be "
                    f"Python 3.10 or newer, with numpy and the baseline's runtime.\n{error}"
                ) from None
            raise
        return connection

    def give_back(self, connection: Connection, rss_mb: float | None = None) -> None:
        if (pooled := self._pooled.get(connection)) is None:
            return
        # Memory that one case left behind would count in the next one's peak.
        pooled.idle_rss_mb = pooled.idle_rss_mb or rss_mb
        grown = (rss_mb or 0) - (pooled.idle_rss_mb or 0) > _MAX_GROWTH_MB
        if grown or not (pooled.reusable and connection.usable):
            self.discard(connection)
            return
        connection.suspend()
        self._idle.append(connection)
        if len(self._idle) > _MAX_IDLE:
            self.discard(self._idle.pop(0))

    def discard(self, connection: Connection) -> None:
        self._pooled.pop(connection, None)
        connection.close()

    def close(self) -> None:
        for connection in list(self._pooled):
            self.discard(connection)
        self._idle.clear()


def _start(connection: Connection, kind: ProcessKind, timeout_s: float) -> None:
    address = registry.address_of(kind.backend)
    start = {"op": "start", "protocol": PROTOCOL, "backend": address}
    connection.request(
        start | {"backend_paths": kind.environment.backend_paths(address)}, "starting", timeout_s
    )
    # This imports the runtime, which would otherwise count in the first load's time.
    connection.request({"op": "devices"}, "looking for devices", timeout_s)
