"""Keeps idle hosts for the next case, since starting Python and a runtime costs more than most loads."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from pytest_infer.backends import registry
from pytest_infer.child.server import PROTOCOL
from pytest_infer.engine.launchers import ChildLink, InProcessLink, Link, request
from pytest_infer.engine.process import ChildProcess
from pytest_infer.errors import EngineError, InferError, InputError

_MAX_IDLE = 4
_MAX_GROWTH_MB = 32
_START_TIMEOUT_S = 120
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


@dataclass(frozen=True)
class HostKind:
    """Hosts of one kind can stand in for each other."""

    backend: str
    threads: int
    purpose: str
    """Keeps apart work that leaves things behind in a process: builds, and each file of user's code."""
    python: str | None = None


class HostPool:
    def __init__(self, *, in_process: bool, tick: Callable[[], None]) -> None:
        self._in_process = in_process
        self._tick = tick
        self._idle: list[ChildLink] = []
        self._keys: dict[ChildLink, object] = {}

    def take(self, kind: HostKind, timeout_s: float) -> Link:
        environment = {**os.environ, **dict.fromkeys(_THREAD_VARIABLES, str(kind.threads)), **_NO_TELEMETRY}
        environment.pop("PYTEST_CURRENT_TEST", None)
        if kind.python:
            # These would hand the other interpreter this one's runtime.
            environment = {k: v for k, v in environment.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
        # A test that sets a variable or changes folder expects its engine to see that.
        key = (kind, environment, Path.cwd())
        for idle in reversed(self._idle):
            if self._keys[idle] == key and idle.process.alive:
                self._idle.remove(idle)
                idle.process.forget_output()
                return idle
        link: Link
        if self._in_process and kind.python is None:
            os.environ.update(_NO_TELEMETRY)
            link = InProcessLink()
        elif os.name != "posix":
            raise InputError(
                "Engines run in a child process on Linux and macOS only. Use --infer-in-process."
            )
        else:
            link = ChildLink(ChildProcess(kind.python or sys.executable, environment, self._tick))
            self._keys[link] = key
        try:
            _start(link, kind, max(timeout_s, _START_TIMEOUT_S))
        except BaseException as error:
            self.discard(link)
            if kind.python and isinstance(error, InferError):
                raise EngineError(
                    f"{kind.python} cannot host backend {kind.backend}. --infer-baseline-python must be "
                    f"Python 3.10 or newer, with numpy and the baseline's runtime.\n{error}"
                ) from None
            raise
        return link

    def give_back(self, link: Link, rss_mb: float | None = None) -> None:
        if not isinstance(link, ChildLink):
            return
        # Memory that one case left behind would count in the next one's peak.
        link.idle_rss_mb = link.idle_rss_mb or rss_mb
        grown = (rss_mb or 0) - (link.idle_rss_mb or 0) > _MAX_GROWTH_MB
        if grown or not link.reusable:
            self.discard(link)
            return
        link.suspend()
        self._idle.append(link)
        if len(self._idle) > _MAX_IDLE:
            self.discard(self._idle.pop(0))

    def discard(self, link: Link) -> None:
        if isinstance(link, ChildLink):
            self._keys.pop(link, None)
            link.process.close()

    def close(self) -> None:
        for link in list(self._keys):
            self.discard(link)
        self._idle.clear()


def _start(link: Link, kind: HostKind, timeout_s: float) -> None:
    address = registry.address_of(kind.backend)
    start = {"op": "start", "protocol": PROTOCOL, "backend": address}
    request(link, {**start, "import_paths": _import_paths(kind, address)}, "starting", timeout_s)
    # This imports the runtime, which would otherwise count in the first load's time.
    request(link, {"op": "devices"}, "looking for devices", timeout_s)


def _import_paths(kind: HostKind, address: str) -> list[str]:
    """pytest's own paths; for another interpreter, only the one that holds a user's backend."""
    if kind.python is None:
        return [str(path) for path in sys.path]
    package = address.partition(":")[0].partition(".")[0]
    file = Path(import_module(package).__file__ or "")
    folder = file.parents[1] if file.stem == "__init__" else file.parent
    return [] if package == "pytest_infer" or folder.name.endswith("-packages") else [str(folder)]
