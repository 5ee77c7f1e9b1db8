"""An engine server in a child process, so that a crash or a hang costs one test."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pytest_infer.child.server import Message
from pytest_infer.errors import EngineError, EngineKilled, InputError
from pytest_infer.storage import frames

_POLL_S = 0.2
_TAIL_BYTES = 8192
_TAIL_LINES = 20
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


class ChildProcess:
    """Carries messages to and from the process. `tick` is called while it waits."""

    def __init__(self, python: str, environment: Mapping[str, str], tick: Callable[[], None]) -> None:
        self._tick = tick
        self._suspended = False
        self._doing = "starting"
        self._timeout_s = self._deadline_s = 0.0
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - closed in close()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_POLL_S)
        boot = str(Path(__file__).parents[1] / "child" / "boot.py")
        start = partial(
            subprocess.Popen,
            [python, "-u", boot, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment,
        )
        try:
            on_main = threading.current_thread() is threading.main_thread()
            self._process = start() if on_main else _lasting_thread.submit(start).result()
        except OSError as error:
            self._channel.close()
            self._log.close()
            raise InputError(f"{python} cannot be started: {error.strerror}. Check the path.") from None
        finally:
            theirs.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Message, doing: str, timeout_s: float) -> None:
        self.resume()
        self._doing, self._timeout_s = doing, timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        frames.write(self._send_all, message)

    def receive(self) -> Message:
        self._deadline_s = time.monotonic() + self._timeout_s
        return dict(frames.read(self))

    def readinto(self, buffer: Any, /) -> int:
        return self._wait_for(partial(self._channel.recv_into, buffer)) or self._report_end()

    def _send_all(self, data: Any) -> None:
        view = memoryview(data)
        while view.nbytes:
            view = view[self._wait_for(partial(self._channel.send, view)) :]

    def _wait_for(self, transfer: Callable[[], _T]) -> _T:
        while True:
            try:
                return transfer()
            except TimeoutError:
                if not self.alive:
                    self._report_end()
                if time.monotonic() > self._deadline_s:
                    self._fail(
                        f"The engine hung while {self._doing}: no answer in {self._timeout_s:.3g} s, "
                        "so it was killed. If it needs longer, raise --infer-timeout."
                    )
                self._tick()
            except ConnectionError:
                self._report_end()

    def _report_end(self) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        status = self._process.returncode
        if status is None or status >= 0:
            self._fail(f"The engine exited with status {status} while {self._doing}.")
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        cause = f" ({_CAUSES[name]})" if name in _CAUSES else ""
        kind = EngineKilled if status == -signal.SIGKILL else EngineError
        self._fail(f"The engine was killed by {name}{cause} while {self._doing}.", kind)

    def _fail(self, message: str, kind: type[EngineError] = EngineError) -> NoReturn:
        message += self.last_output()
        self.close()
        raise kind(message)

    def last_output(self) -> str:
        """The end of what the runtime printed, as a paragraph for a failure."""
        if self._log.closed:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES)).decode(errors="replace")
        plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1f]", "", tail)
        lines = [f"\n  {line}" for line in plain.splitlines() if line.strip()][-_TAIL_LINES:]
        return "\nThe runtime's last output:" + "".join(lines) if lines else ""

    def forget_output(self) -> None:
        self._log.truncate(0)

    def suspend(self) -> None:
        """Stops the engine's threads, which would spin while they wait for work."""
        if not self._suspended:
            self._signal(signal.SIGSTOP)
            self._suspended = True

    def resume(self) -> None:
        if self._suspended:
            self._signal(signal.SIGCONT)
            self._suspended = False

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        if self._log.closed:
            return
        self._signal(signal.SIGKILL)
        self._process.kill()
        # A process that is stuck in a driver cannot be killed, and must not hold up the next test.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._channel.close()
        self._log.close()
