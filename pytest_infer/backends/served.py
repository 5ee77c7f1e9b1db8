"""What the backends of servers share. Their engines are clients, and another process does the work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_infer.backends.protocol import Arrays, BuildJob, EngineInfo
from pytest_infer.backends.text_generator import TextGenerator
from pytest_infer.errors import InferError, Unsupported
from pytest_infer.models import model

SERVED = "served"
"""The precision of a server, which is whatever it was started with."""
PRECISIONS = (SERVED, *model.PRECISIONS)


class ServerError(InferError):
    """The server failed, or broke the protocol."""


class Client(ABC):
    """An engine that calls a server. Its own memory, load and waits for a core say nothing of the model."""

    info: EngineInfo
    text_generator: TextGenerator | None = None

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays: ...

    @abstractmethod
    def new_client(self) -> Client:
        """A client of the same server for another thread. Closing it leaves the server running."""

    @abstractmethod
    def close(self) -> None: ...

    def server_usage(self) -> Mapping[str, float | None]:
        """The metrics of the server's own processes, where those are known."""
        return {}

    def explain_failure(self) -> None:  # noqa: B027 - Only a service's process can be looked at.
        """Called after a request has failed. It raises the cause, if it knows one."""


class RunningServers:
    """The base of a backend whose servers someone else starts.

    They all count as one device, so that two workers never time the same one at once.
    """

    precisions = PRECISIONS
    device_kind = "server"

    def devices(self) -> Sequence[str]:
        return ["0"]


def built(job: BuildJob) -> Path:
    """A server needs no build, and cannot be given another precision."""
    if job.case.precision != SERVED and not job.is_variant:
        raise Unsupported(
            f"A server cannot be switched to {job.case.precision}. Leave precisions= out, or name one that "
            f'runs so, with variants={{"{job.case.precision}": other}} on the Model or the Service.'
        )
    return job.model
