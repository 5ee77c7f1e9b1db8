"""pytest's side of the link to one board: connecting, and matching answers to requests."""

from __future__ import annotations

import inspect
import os
import queue
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from execnet import RemoteError, gateway_base, gateway_bootstrap

from pytest_infer import errors
from pytest_infer.child.server import Ask, Message
from pytest_infer.engine.boards import bootstrap, own_code
from pytest_infer.engine.boards.spec import BoardSpec
from pytest_infer.engine.boards.wire import Wire
from pytest_infer.engine.channel import Channel
from pytest_infer.engine.environment import Environment
from pytest_infer.errors import EngineError, InferError, InputError

SILENCE_S = 20.0
_CONNECT_S = 120.0
_POLL_S = 0.2
_SHOWN_LINES = 3


class LinkLost(EngineError):
    """The board cannot be reached, or its link has ended."""


class _Pipes(gateway_base.Popen2IO):
    """Gives execnet the pipes of a process that we started.

    The public `makegateway` starts ssh itself, on the terminal, where it could prompt. It has no time limit,
    does not keep ssh's errors, and gives no way to kill it. So pyproject.toml bounds execnet's version.
    """

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__(process.stdin, process.stdout, gateway_base.get_execmodel("thread"))
        self.wait, self.kill = process.wait, process.kill


class Link:
    """One connection. Once it has ended, every request raises `LinkLost`. `tick` is called while it waits."""

    def __init__(self, spec: BoardSpec, tick: Callable[[], None]) -> None:
        self._name, self._tick = spec.name, tick
        self._numbers = count(1)
        self._answers: dict[int, queue.SimpleQueue[Message]] = {}
        self._end_cause: str | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the link.
        self._sending = threading.Lock()
        command = spec.command()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=Environment(python=command[0]).variables(threads=1),
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise LinkLost(
                f"Board {spec.name} cannot be reached: {command[0]} cannot be started ({error.strerror})."
            ) from None
        deadline = threading.Timer(_CONNECT_S, self._end, [f"it gave no answer in {_CONNECT_S:g} s"])
        deadline.start()
        try:
            self._wire = Wire(self._greet(spec), SILENCE_S, self._deliver, self._end)
        except BaseException:
            self.close()
            raise
        finally:
            deadline.cancel()

    def _greet(self, spec: BoardSpec) -> Any:
        gateway = spec.gateway
        start = {"variables": gateway.env, "folder": gateway.chdir, "nice": int(gateway.nice or 0)}
        try:
            pipes: Any = _Pipes(self._process)
            self._gateway = gateway_bootstrap.bootstrap(pipes, gateway)
            channel = self._gateway.remote_exec(inspect.getsource(bootstrap))
            channel.send(start | {"digest": own_code.digest(), "silence_s": SILENCE_S})
            while "wants" in (reply := channel.receive()):
                channel.send(own_code.archive())
        except AssertionError:
            raise self._unreachable("its shell prints something as it starts. Make that quiet") from None
        except RemoteError as error:
            cause = str(error).strip().splitlines()[-1]
            raise LinkLost(
                f"Board {self._name} was reached, but its Python cannot start the agent: {cause}. Mend that "
                "Python, or name another by adding //python=PATH to the spec."
            ) from None
        except (OSError, EOFError):
            raise self._unreachable(self._end_cause) from None
        if "problem" in reply:
            raise LinkLost(f"Board {self._name} cannot be used. {reply['problem']}")
        return channel

    def _unreachable(self, cause: str | None) -> LinkLost:
        said = self._last_errors()
        if "SyntaxError" in said:
            advice = "Its Python is too old. Name one of 3.8 or newer, by adding //python=PATH to the spec."
            return LinkLost(f"Board {self._name} cannot be used. {advice}")
        return LinkLost(
            f"Board {self._name} cannot be reached: {(cause or said or 'it closed the link').rstrip('.')}. "
            "Check that ssh logs in with a key and with no question, and that //python=PATH names its Python."
        )

    def _last_errors(self) -> str:
        self._errors.seek(0)
        return " ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:])

    @property
    def is_open(self) -> bool:
        return self._end_cause is None

    def post(self, op: str, **arguments: Any) -> int:
        """Sends a request, whose answer `wait` gives. Raises TypeError for a value that has no encoding."""
        number = next(self._numbers)
        encoded = Wire.encode({"id": number, "op": op, **arguments})
        self._answers[number] = queue.SimpleQueue()
        try:
            with self._sending:
                self._wire.send(encoded if self.is_open else b"")
        except BaseException as error:
            # After half a message, nothing more could be understood.
            self._end("the link was closed")
            if not isinstance(error, OSError):
                raise
        return number

    def tell(self, op: str, **arguments: Any) -> None:
        """Sends a request whose answer does not matter."""
        if self.is_open:
            del self._answers[self.post(op, **arguments)]

    def call(self, op: str, doing: str, **arguments: Any) -> Any:
        return self.wait(self.post(op, **arguments), doing)

    def wait(self, number: int, doing: str, answer: Ask | None = None) -> Any:
        """Waits for the value of a request. `answer` replies to what a build asks meanwhile."""
        channel = Channel(
            send=lambda value: self.tell("answer", value=value),
            receive=partial(self._next, number, doing),
            cancel=partial(self.tell, "cancel", request=number),
        )
        try:
            reply = channel.wait(answer)
        finally:
            del self._answers[number]
        if "error" in reply:
            raise self._error(reply["error"], reply["message"])
        return reply["value"]

    def _next(self, number: int, doing: str) -> Message:
        while True:
            with suppress(queue.Empty):
                return self._answers[number].get(timeout=_POLL_S if self.is_open else 0)
            if not self.is_open:
                cause = " ".join(filter(None, [f"{self._end_cause}.", self._last_errors()]))
                raise LinkLost(f"Board {self._name} was lost while {doing}: {cause}")
            self._tick()

    def _error(self, name: str, message: str) -> InferError:
        kind = errors.Unavailable if name == "BackendUnavailable" else getattr(errors, name, None)
        is_ours = isinstance(kind, type) and issubclass(
            kind, (InputError, EngineError, errors.Unsupported, errors.Unavailable)
        )
        error: InferError = (kind if kind and is_ours else EngineError)(f"On board {self._name}: {message}")
        return error

    def _deliver(self, message: Message) -> None:
        if waiting := self._answers.get(message["id"]):
            waiting.put(message)

    def _end(self, cause: str) -> None:
        """Cuts the link, which also frees a thread that is blocked in a write to it."""
        if self.is_open:
            self._end_cause = cause
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._end("the link was closed")
        self._process.wait()
        if hasattr(self, "_gateway"):
            self._gateway.join(1)
        for file in filter(None, (self._process.stdin, self._process.stdout, self._errors)):
            with suppress(OSError):
                file.close()
