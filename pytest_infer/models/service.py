"""How to start a service and call it, written as an address that can stand for a model's path."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from pytest_infer.errors import InputError
from pytest_infer.models.factory import Factory

PORT, GRPC_PORT = "{port}", "{grpc_port}"
_SCHEME = "service:"
_READY_PATHS = {"openai": "/health", "oip": "/v2/health/ready"}
_EXAMPLE = '["uvicorn", "app:app", "--port", "{port}"]'


def is_service(path: Path | str) -> bool:
    """True for a service's address, also as the path of a build."""
    return str(path).startswith(_SCHEME + "%7B")


@dataclass(frozen=True)
class ServiceAddress:
    """All that `Service(...)` was told about its process. `str()` writes it, and `parse` reads it back."""

    command: Sequence[str]
    ready: str
    client: str
    """"openai", "oip", or the `module:qualname` of a function."""
    folder: str

    @classmethod
    def checked(cls, command: object, ready: object, client: object, cwd: object) -> ServiceAddress:
        if not (isinstance(command, list | tuple) and command):
            raise InputError(
                f"A service's command must be a list of words, such as {_EXAMPLE}. No shell runs it."
            )
        if odd := [word for word in command if not isinstance(word, str | int | float | os.PathLike)]:
            raise InputError(f"A service's command holds {odd[0]!r:.60}. Give texts, numbers and paths.")
        words = [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in command]
        if not any(PORT in word for word in words):
            raise InputError(
                f"A service's command must hold {PORT}, so that each start has a port of its own, as in "
                f'{_EXAMPLE}. To set a variable, begin with "env", "PORT={PORT}".'
            )
        name = _client(client)
        ready = _READY_PATHS.get(name, "/health") if ready is None else ready
        if not (isinstance(ready, str) and ready.startswith("/") and ready.isprintable()):
            raise InputError(f'A service\'s ready= must be a path such as "/health", not {ready!r:.60}.')
        if not isinstance(cwd, str | os.PathLike):
            raise InputError(f"A service's cwd= must be a folder, not {cwd!r:.60}.")
        return cls(words, ready, name, os.fsdecode(cwd))

    @classmethod
    def parse(cls, path: Path | str) -> ServiceAddress:
        return cls(**json.loads(unquote(str(path).removeprefix(_SCHEME))))

    def __str__(self) -> str:
        return _SCHEME + quote(json.dumps(asdict(self)), safe="")

    def starting_at(self, folder: Path) -> ServiceAddress:
        return replace(self, folder=str(folder.absolute() / Path(self.folder).expanduser()))

    @property
    def function(self) -> Factory | None:
        return None if self.client in _READY_PATHS else Factory(self.client)

    def named_files(self) -> list[str]:
        """The files that its command names, also after an equals sign, less an environment's programs."""
        paths = (Path(self.folder, word.rpartition("=")[2]) for word in self.command)
        return [str(path) for path in filter(os.path.isfile, paths) if path.parent.name != "bin"]


def _client(client: object) -> str:
    if isinstance(client, str) and client in _READY_PATHS:
        return client
    try:
        return Factory.of(client)
    except InputError:
        raise InputError(
            f'A service\'s client cannot be {client!r:.80}. Give "openai", "oip", or a function '
            "`def call(inputs, url): ...` from the top level of a module, where the engine's own process "
            "can import it."
        ) from None
