"""Runs an engine server in a child process, so that a crash or a hang costs one test."""

from __future__ import annotations

import os
import re
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pytest_infer import processes
from pytest_infer.backends import jetson
from pytest_infer.child.linux import GroupGuard
from pytest_infer.child.server import OUT_OF_MEMORY, Message
from pytest_infer.engine.channel import Channel
from pytest_infer.errors import EngineCrashed, EngineError, EngineKilled, InputError, OutOfMemory
from pytest_infer.storage import frames

_BOOT = Path(__file__).parents[1] / "child" / "boot.py"
_POLL_S = 0.2
_TAIL_BYTES = 8192
_TAIL_LINES = 20
_ABORT_LINES = 3
_PIPE_BYTES = 256 << 10
_F_SETPIPE_SZ = 1031  # A board's Python 3.8 has no name for it.
_GATHER_S = 0.002
_CAUSES = {
    "SIGSEGV": "a segmentation fault",
    "SIGABRT": "the runtime aborted",
    "SIGBUS": "a bad memory access",
    "SIGILL": "an instruction that this CPU lacks",
    "SIGKILL": "most often the out-of-memory killer; try a smaller batch",
}

_T = TypeVar("_T")

# Linux kills the child when the thread that started it ends. This one lasts as long as the process.
_lasting_thread = ThreadPoolExecutor(1, "pytest-infer")


class _OutputTail:
    """Keeps the end of what is written to a pipe, in memory.

    A thread empties the pipe, so the writer does not depend on what pytest is waiting for. The thread sleeps
    while nothing is written, and ends when the last writer does.
    """

    def __init__(self, descriptor: int) -> None:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, _F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(descriptor, False)
        self._pipe = os.fdopen(descriptor, "rb", buffering=0)
        self._tail = b""
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, name="pytest-infer-output", daemon=True).start()

    def lines(self) -> list[str]:
        with self._lock:
            self._read()
            text = self._tail.decode(errors="replace")
        plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1f]", "", text)
        return [line for line in plain.splitlines() if line.strip()]

    def forget(self) -> None:
        with self._lock:
            self._read()
            self._tail = b""

    def _follow(self) -> None:
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while True:
            readable.poll()
            with self._lock:
                if (chunk := self._read()) == b"":
                    self._pipe.close()
                    return
            # Waking this thread for every line would add to the time of the call that prints it.
            if len(chunk or b"") < _PIPE_BYTES // 8:
                time.sleep(_GATHER_S)

    def _read(self) -> bytes | None:
        """Empties the pipe. Gives None if it was empty, and no bytes once all its writers have ended."""
        chunk = b"" if self._pipe.closed else self._pipe.read(_PIPE_BYTES)
        if chunk:
            self._tail = (self._tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return chunk


class ChildProcess:
    """Carries messages to and from the process. `tick` is called while it waits."""

    def __init__(
        self,
        python: str,
        environment: Mapping[str, str],
        import_paths: Sequence[str],
        tick: Callable[[], None],
        *,
        folder: str | None = None,
        boot: Path = _BOOT,
        subject: str = "The engine",
    ) -> None:
        self._subject = subject
        self._tick = tick
        self._suspended = self._closed = False
        self._doing = "starting"
        self._starts_service = False
        self._service_groups: dict[int, GroupGuard] = {}
        self._timeout_s = self._deadline_s = self._worked_s = 0.0
        output, their_output = os.pipe()
        self._output = _OutputTail(output)
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_S)
        start = partial(
            subprocess.Popen,
            [python, "-u", str(boot), str(theirs.fileno()), str(os.getpid()), *import_paths],
            stdin=subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            pass_fds=[theirs.fileno()],
            env=environment,
            cwd=folder,
        )
        try:
            on_main = threading.current_thread() is threading.main_thread()
            self._process = start() if on_main else _lasting_thread.submit(start).result()
        except OSError as error:
            self._socket.close()
            raise InputError(f"{python} cannot be started: {error.strerror}. Check the path.") from None
        finally:
            theirs.close()
            os.close(their_output)
        # The engine leads a process group, which also holds the processes that its model starts.
        self._guard = GroupGuard(self._process.pid)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._process.pid

    def terminate(self) -> None:
        """Sends SIGTERM to the process, and not to the processes that it started."""
        self._process.terminate()

    def wait(self, timeout_s: float) -> None:
        """Gives the process this long to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def channel(self, doing: str, timeout_s: float) -> Channel:
        """The channel for one request. Giving the request up kills the process."""
        return Channel(partial(self._send, doing=doing, timeout_s=timeout_s), self._receive, self.close)

    def _send(self, message: Message, doing: str, timeout_s: float) -> None:
        self.resume()
        self._doing, self._timeout_s, self._worked_s = doing, timeout_s, 0.0
        self._deadline_s = time.monotonic() + timeout_s
        frames.write(self._send_all, message)

    def _receive(self) -> Message:
        self._deadline_s = time.monotonic() + self._timeout_s
        return dict(frames.read(self))

    def run_for(self, seconds: float) -> bool:
        """Lets the process work on its request. If it has no answer by then, it is suspended again."""
        start_s = time.monotonic()
        self.resume()
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            if selector.select(seconds) or not self.alive:
                return True
        self.suspend()
        self._worked_s += time.monotonic() - start_s
        if self._worked_s > self._timeout_s:
            self._report_hang()
        return False

    def readinto(self, buffer: Any, /) -> int:
        return self._wait_for(partial(self._socket.recv_into, buffer)) or self._report_end()

    def _send_all(self, data: Any) -> None:
        view = memoryview(data)
        while view.nbytes:
            view = view[self._wait_for(partial(self._socket.send, view)) :]

    def _wait_for(self, transfer: Callable[[], _T]) -> _T:
        while True:
            try:
                return transfer()
            except socket.timeout:  # noqa: UP041 - It is no TimeoutError on a board's Python 3.8.
                if not self.alive:
                    self._report_end()
                if time.monotonic() > self._deadline_s:
                    self._report_hang()
                self._tick()
                if self._doing.startswith("starting"):
                    self._find_service_groups()
            except ConnectionError:
                self._report_end()

    def _report_hang(self) -> NoReturn:
        if self._starts_service and self._doing.startswith("starting"):
            self._fail(
                f"The service was not ready after {self._timeout_s:.3g} s, so it was killed. If it needs "
                "longer, raise --infer-timeout."
            )
        flag = "--infer-build-timeout" if self._doing.startswith("building") else "--infer-timeout"
        self._fail(
            f"{self._subject} hung while {self._doing}: no answer in {self._timeout_s:.3g} s, "
            f"so it was killed. If it needs longer, raise {flag}."
        )

    def _report_end(self) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        status = self._process.returncode
        if status is None or status >= 0:
            self._fail(f"{self._subject} exited with status {status} while {self._doing}.")
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        cause = f" ({_CAUSES[name]})" if name in _CAUSES else ""
        kind: type[EngineError] = EngineKilled if status == -signal.SIGKILL else EngineCrashed
        # C++ aborts on an uncaught std::bad_alloc, and only its last words tell that from another abort.
        if status == -signal.SIGABRT and any(map(OUT_OF_MEMORY.search, self._output.lines()[-_ABORT_LINES:])):
            kind = OutOfMemory
        advice = f" {text}" if status == -signal.SIGABRT and (text := jetson.offline_cores_advice()) else ""
        self._fail(f"{self._subject} was killed by {name}{cause} while {self._doing}.{advice}", kind)

    def _fail(self, message: str, kind: type[EngineError] = EngineCrashed) -> NoReturn:
        message += self.last_output()
        self.close()
        raise kind(message)

    def last_output(self) -> str:
        """The end of what the runtime printed, as a paragraph for a failure."""
        if self._closed:
            return ""
        lines = [f"\n  {line}" for line in self._output.lines()[-_TAIL_LINES:]]
        return "\nThe runtime's last output:" + "".join(lines) if lines else ""

    def forget_output(self) -> None:
        self._output.forget()

    def suspend(self) -> None:
        """Stops the engine's threads, which would spin while they wait for work."""
        if not self._suspended:
            self._signal(signal.SIGSTOP)
            self._suspended = True

    def resume(self) -> None:
        if self._suspended:
            self._signal(signal.SIGCONT)
            self._suspended = False

    def follow_service(self, *, running: bool) -> None:
        """While a service runs, those of its processes that leave the engine's group share its fate too."""
        self._starts_service = running
        self._find_service_groups()
        while self._service_groups and not running:
            self._service_groups.popitem()[1].close()

    def _find_service_groups(self) -> None:
        family = (
            processes.marked_family(self.pid, processes.service_mark(self.pid))
            if self._starts_service
            else []
        )
        for group in {each.group for each in family} - {self.pid, os.getpgrp(), *self._service_groups}:
            self._service_groups[group] = GroupGuard(group)

    def _signal(self, number: int) -> None:
        for group in (self._process.pid, *self._service_groups):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._find_service_groups()
        self._signal(signal.SIGKILL)
        self.follow_service(running=False)
        self._process.kill()
        # A process that is stuck in a driver cannot be killed, and must not hold up the next test.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._socket.close()
        self._guard.close()
