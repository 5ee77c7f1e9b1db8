"""The ways to start an engine server, and the connection that each one gives."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pytest_infer import errors
from pytest_infer.child.server import Ask, EngineServer, Message
from pytest_infer.engine.environment import NO_TELEMETRY, Environment
from pytest_infer.engine.process import ChildProcess
from pytest_infer.storage import frames

_ERRORS = {kind.__name__: kind for kind in (errors.InputError, errors.Unsupported, errors.Unavailable)}
_ERRORS_BY_CAUSE = {"memory": errors.OutOfMemory, "exit": errors.EngineCrashed}

Receive = Callable[["Ask | None"], Any]
"""Waits for the value of a request. Its argument replies to what the server asks meanwhile."""


class Connection(Protocol):
    """Carries requests to one engine server, and raises its errors again in pytest's process."""

    @property
    def isolated(self) -> bool:
        """True if the server has a process of its own, so that a crash or a hang fails only one test."""

    @property
    def usable(self) -> bool:
        """False after an error, an interrupted request, or the end of the process."""

    @property
    def depth(self) -> int:
        """How many requests may be posted before the first one's value is received."""

    def post(self, request: Message, doing: str, timeout_s: float) -> Receive:
        """Sends a request without waiting. `doing` completes "The engine failed while ..." in a failure."""

    def request(self, message: Message, doing: str, timeout_s: float, answer: Ask | None = None) -> Any:
        """Sends a request, and waits for its value."""
        return self.post(message, doing, timeout_s)(answer)

    def run_for(self, seconds: float) -> bool:
        """Lets the server work on the last request, then suspends it. True once its value is ready."""

    def last_output(self) -> str:
        """The end of what the runtime printed, as a paragraph for a failure."""

    def forget_output(self) -> None: ...

    def suspend(self) -> None:
        """Keeps the server off its cores until the next request."""

    def follow_service(self, *, running: bool) -> None:
        """Says that the engine is about to start a service, has started it, or has stopped it."""
        return

    def close(self) -> None: ...


class Launcher(Protocol):
    """Starts engine servers on this machine."""

    def launch(self, environment: Environment, variables: Mapping[str, str]) -> Connection: ...


class ChildLauncher:
    """Starts a child process. `tick` is called while pytest waits for it."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick

    def launch(self, environment: Environment, variables: Mapping[str, str]) -> Connection:
        if os.name != "posix":
            raise errors.InputError(
                "Engines run in a child process on Linux and macOS only. Use --infer-in-process."
            )
        return _ChildConnection(
            ChildProcess(
                environment.executable,
                variables,
                environment.import_paths(),
                self._tick,
                folder=environment.folder,
            )
        )


class InProcessLauncher:
    """Runs engines inside pytest, for a debugger. Another environment still needs a child process."""

    def __init__(self, for_other_environments: Launcher) -> None:
        self._for_other_environments = for_other_environments

    def launch(self, environment: Environment, variables: Mapping[str, str]) -> Connection:
        if environment != Environment():
            return self._for_other_environments.launch(environment, variables)
        os.environ.update(NO_TELEMETRY)
        return _InProcessConnection()


class _ChildConnection(Connection):
    isolated = True
    depth = 1

    def __init__(self, process: ChildProcess) -> None:
        self._process = process
        self._answered = True

    @property
    def usable(self) -> bool:
        return self._answered and self._process.alive

    def post(self, request: Message, doing: str, timeout_s: float) -> Receive:
        # If anything interrupts a request before its answer is in, the server's state is unknown.
        self._answered = False
        channel = self._process.channel(doing, timeout_s)
        try:
            channel.send(request)
        except TypeError as error:
            raise errors.InputError(f"The model's inputs cannot be sent to it: {error}.") from None
        return lambda answer: self._value_of(channel.wait(answer), doing)

    def run_for(self, seconds: float) -> bool:
        return self._process.run_for(seconds)

    def _value_of(self, reply: Message, doing: str) -> Any:
        """Returns the reply's value, or raises its error."""
        if "value" in reply:
            self._answered = True
            return reply["value"]
        if reply["error"] in _ERRORS:
            raise _ERRORS[reply["error"]](reply["message"])
        opening = f"The engine failed while {doing}: " if reply["error"] != "InferError" else ""
        kind = _ERRORS_BY_CAUSE.get(reply.get("cause", ""), errors.EngineError)
        raise kind(opening + reply["message"] + self.last_output())

    def last_output(self) -> str:
        return self._process.last_output()

    def forget_output(self) -> None:
        self._process.forget_output()

    def suspend(self) -> None:
        self._process.suspend()

    def follow_service(self, *, running: bool) -> None:
        self._process.follow_service(running=running)

    def close(self) -> None:
        self._process.close()


class _InProcessConnection(Connection):
    """Calls a server in pytest's process. Exceptions keep their tracebacks, and a crash ends the run."""

    isolated = False
    depth = 1
    usable = True

    def __init__(self) -> None:
        self._answer: Ask | None = None
        self._server = EngineServer(lambda question: self._answer(question) if self._answer else {})

    def post(self, request: Message, doing: str, timeout_s: float) -> Receive:
        # The request is copied, so that a model which writes to its inputs behaves as it would in a child.
        wire = io.BytesIO()
        frames.write(wire.write, {**request, "cpus": []} if "cpus" in request else request)
        wire.seek(0)
        self._request = frames.read(wire)
        return self._receive

    def run_for(self, seconds: float) -> bool:
        """Returns at once, since the work is done only when the value is received."""
        return True

    def _receive(self, answer: Ask | None) -> Any:
        self._answer = answer
        # The value is copied, since a model may reuse its output buffers.
        return copy.deepcopy(self._server.handle(self._request))

    def last_output(self) -> str:
        return ""

    def forget_output(self) -> None:
        """Does nothing, since pytest captures the output itself."""

    def suspend(self) -> None:
        """Does nothing, since pytest's own process cannot be suspended."""

    def close(self) -> None:
        """Does nothing, since there is no process to end."""
