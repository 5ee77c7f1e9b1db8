"""One start of a service: its processes, from the command to the end of its last child."""

from __future__ import annotations

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from pytest_infer import processes
from pytest_infer.errors import InferError, InputError
from pytest_infer.models.service import GRPC_PORT, PORT, ServiceAddress

HOST = "127.0.0.1"
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true", "VLLM_NO_USAGE_STATS": "1"}
_POLL_S, _POLL_SHARE = 0.01, 0.02
_READY_TIMEOUT_S = 5
_SHUTDOWN_S = 3
_LAST_WORDS_S = 0.3


class ServiceProcess:
    """Starts the command on this process's cores, and in its group, so that both are suspended together.

    Its output is this process's too, so a failure shows the end of it.
    """

    def __init__(self, address: ServiceAddress, variables: Mapping[str, str]) -> None:
        self.port, self.grpc_port = _free_ports()
        self._address, self._start_s = address, time.perf_counter()
        self._mark = processes.service_mark(os.getpgrp()) + f"{self.port};"
        self._others = {each.pid for each in processes.adopted()}
        self.ready_ms = 0.0
        words = [
            word.replace(PORT, str(self.port)).replace(GRPC_PORT, str(self.grpc_port))
            for word in address.command
        ]
        # The programs beside this Python are found even where its virtual environment is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        name, _, value = self._mark.partition("=")
        given = {"PATH": path, "PYTHONUNBUFFERED": "1", name: value, **variables}
        try:
            self._process = subprocess.Popen(
                words,
                cwd=address.folder,
                env=_NO_TELEMETRY | dict(os.environ) | given,
                stdin=subprocess.DEVNULL,
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"The service's program {words[0]!r} cannot be started in {address.folder}: {error}. Check "
                "the command, which is a list with one word in each item, and cwd=."
            ) from None

    def wait_for(self, obstacle: Callable[[], str | None]) -> None:
        """Waits until `obstacle` names none. pytest's process ends a wait that takes too long."""
        said = None
        while (reason := obstacle()) is not None:
            self.require_alive(
                f"before it was ready. It was started in {self._address.folder}; cwd= sets that"
            )
            if reason != said:
                print(
                    f"pytest-infer: the service is not ready: {(said := reason)}", file=sys.stderr, flush=True
                )
            time.sleep(max(_POLL_S, _POLL_SHARE * (time.perf_counter() - self._start_s)))
        self.ready_ms = (time.perf_counter() - self._start_s) * 1e3

    def why_not_ready(self) -> str | None:
        path = self._address.ready
        try:
            with closing(http.client.HTTPConnection(HOST, self.port, timeout=_READY_TIMEOUT_S)) as connection:
                connection.request("GET", quote(path, safe="/?=&%:"))
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return f"nothing answers at {HOST}:{self.port}{path}"
        return None if 200 <= status < 300 else f"{path} answers with status {status}; ready= sets that path"

    def require_alive(self, when: str = "while it was in use", wait_s: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(wait_s)
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise InferError(f"The service {how} {when}.")

    def explain_failure(self) -> None:
        """After a failed call, lets it write down why, and raises if it has died."""
        self.require_alive(wait_s=_LAST_WORDS_S)

    def peak_rss_mb(self) -> float | None:
        """The sum of its processes' peaks."""
        return sum(each.peak_rss_mb() for each in self._family()) or None

    def stop(self) -> None:
        family = self._family()
        # A program such as `docker run` stops what it runs only if it is asked.
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_S)
        running = processes.running()
        left = [
            each for each in family if each.start_ticks == getattr(running.get(each.pid), "start_ticks", None)
        ]
        for each in (*left, *self._family()):
            with suppress(OSError):
                os.kill(each.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def _family(self) -> list[processes.Process]:
        marked = processes.marked_family(self._process.pid if self._process.poll() is None else 0, self._mark)
        found = {each.pid: each for each in (*marked, *processes.adopted())}
        return [each for pid, each in found.items() if pid not in self._others]


def _free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]
