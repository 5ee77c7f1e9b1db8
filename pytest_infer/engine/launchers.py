"""Requests to a host, wherever it runs, with its errors raised again here."""

from __future__ import annotations

import copy
import io
from typing import Any

from pytest_infer import errors
from pytest_infer.child.server import Ask, Host, Message
from pytest_infer.engine.process import ChildProcess
from pytest_infer.storage import frames

_ERRORS = {kind.__name__: kind for kind in (errors.InputError, errors.Unsupported, errors.Unavailable)}


class ChildLink:
    isolated = True

    def __init__(self, process: ChildProcess) -> None:
        self.process = process
        self.reusable = True
        self.idle_rss_mb: float | None = None

    def send(self, request: Message, doing: str, timeout_s: float) -> None:
        # Until its answer is in, whatever interrupts a request leaves the host in an unknown state.
        self.reusable = False
        self._doing, self._timeout_s = doing, timeout_s
        try:
            self.process.send(request, doing, timeout_s)
        except TypeError as error:
            raise errors.InputError(f"The model's inputs cannot be sent to it: {error}.") from None

    def receive(self, answer: Ask | None = None) -> Any:
        reply = self.process.receive()
        while "ask" in reply and answer:
            self.process.send(answer(reply["ask"]), self._doing, self._timeout_s)
            reply = self.process.receive()
        if "value" in reply:
            self.reusable = True
            return reply["value"]
        if reply["error"] in _ERRORS:
            raise _ERRORS[reply["error"]](reply["message"])
        opening = f"The engine failed while {self._doing}: " if reply["error"] != "InferError" else ""
        raise errors.EngineError(opening + reply["message"] + self.last_output())

    def last_output(self) -> str:
        return self.process.last_output()

    def suspend(self) -> None:
        self.process.suspend()


class InProcessLink:
    """For a debugger: exceptions keep their tracebacks, and nothing guards against a crash or hang."""

    isolated = False
    reusable = True

    def __init__(self) -> None:
        self._answer: Ask | None = None
        self._host = Host(lambda question: self._answer(question) if self._answer else {})

    def send(self, request: Message, doing: str, timeout_s: float) -> None:
        # Copied, so that a model which writes to its inputs spoils no more than it would in a child.
        wire = io.BytesIO()
        frames.write(wire.write, {**request, "cpus": []} if "cpus" in request else request)
        wire.seek(0)
        self._request = frames.read(wire)

    def receive(self, answer: Ask | None = None) -> Any:
        self._answer = answer
        # Copied, since a model may reuse its output buffers.
        return copy.deepcopy(self._host.handle(self._request))

    def last_output(self) -> str:
        return ""

    def suspend(self) -> None:
        """pytest's own process cannot be suspended."""


Link = ChildLink | InProcessLink


def request(link: Link, message: Message, doing: str, timeout_s: float, answer: Ask | None = None) -> Any:
    link.send(message, doing, timeout_s)
    return link.receive(answer)
