"""One board, as the tests see it: its facts, its files, and its pool of engine processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends import registry
from pytest_infer.child.server import Ask, Message
from pytest_infer.engine.boards import needed_files, transient_files
from pytest_infer.engine.boards.link import Link
from pytest_infer.engine.boards.spec import BoardSpec
from pytest_infer.engine.boards.transfer import Transfer
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.launchers import Connection, Receive
from pytest_infer.engine.pool import ProcessKind
from pytest_infer.engine.progress import Progress
from pytest_infer.errors import InferError, InputError
from pytest_infer.models.factory import Factory
from pytest_infer.models.model import is_python_file
from pytest_infer.settings import Settings
from pytest_infer.storage.cache import Cache
from pytest_infer.wording import listed

_NAMED_FILES = 6


@dataclass(frozen=True)
class SentModel:
    """A model's path on a board, and the pool of the processes that can load it."""

    path: str
    pool: BoardPool
    notes: Sequence[str] = ()


def _what_went(code: Path, files: Sequence[Path]) -> str:
    """A note that lists the files that were sent, since one that stayed behind need not cause an error."""
    names = [os.path.relpath(file, code.parent) for file in files if file != code]
    size_mb = sum(file.stat().st_size for file in files) / 1e6
    others = f"with {listed(names, _NAMED_FILES)} ({size_mb:.1f} MB)" if names else "alone"
    return f"{code.name} went to the board {others}; to send another file, write its path in it as a string"


class Board:
    """A connected board. After its link ends, a new one takes its place."""

    def __init__(self, spec: BoardSpec, settings: Settings, cache: Cache, progress: Progress) -> None:
        self.name = spec.name
        self.link = Link(spec, progress.tick)
        self.transfer = Transfer(self.link, cache, progress.show)
        try:
            facts = self.link.call(
                "start",
                "connecting",
                cache_size_bytes=settings.cache_size_bytes,
                lease_dir=str(settings.lease_dir) if settings.lease_dir else None,
                borrows_devices=settings.borrows_devices,
            )
        except BaseException:
            self.link.close()
            raise
        self.machine: dict[str, str] = facts["machine"]
        self.python: str = facts["python"]

    def send(self, model: Path, environment: Environment, pipeline: Factory | None = None) -> SentModel:
        folder, paths = Path(environment.folder or Path.cwd()), environment.project_paths()
        code = [model] if is_python_file(model) else []
        code += needed_files.of_module(pipeline.module, paths) if pipeline else []
        of_code = sorted({file for each in code for file in needed_files.of_model(each, folder, paths)})
        weights = [] if model in code else needed_files.with_weights(model)
        # A model's folder is its weights, but for what hides in it.
        hidden = [file for file in weights if model.is_dir() and file.name.startswith(".")]
        paths = [path for path in paths if any(file.is_relative_to(path) for file in of_code)]
        folders = [*([model] if model.is_dir() else []), *([folder, *paths] if code else [])]
        files = list(dict.fromkeys([*weights, *of_code]))
        copy_of = self.transfer.send(files, folders, transient_files.among([*hidden, *of_code]))
        if not code:
            return SentModel(copy_of(model), BoardPool(self, None))
        project = {"folder": copy_of(folder), "paths": list(map(copy_of, paths))}
        return SentModel(copy_of(model), BoardPool(self, project), [_what_went(code[-1], of_code)])

    def build(
        self,
        job: Message,
        answer: Ask,
        run_here: Callable[[Message, Ask], Message],
        run_in: Callable[[BoardPool, Message, Ask], Message],
    ) -> Message:
        """Builds on the board, and fetches the build. What the board asks for is made here and sent."""

        def answer_board(question: Message) -> Message:
            if "step" not in question:
                file = Path((calibration := answer(question))["path"])
                return calibration | {"path": self.transfer.send([file], [], transient=[file])(file)}
            made = run_here(job | {"step": question, "cpus": []}, answer)
            return made | (
                {"path": self.send(Path(made["path"]), Environment()).path} if "path" in made else {}
            )

        sent = self.send(Path(job["model"]), Environment())
        built = run_in(sent.pool, job | {"model": sent.path, "on_board": True}, answer_board)
        return built | {"path": self.transfer.fetch(built["path"])}

    def close(self) -> None:
        with suppress(InferError):
            if self.link.is_open:
                self.link.call("stop", "closing")
        self.link.close()


class BoardPool:
    """Stands for the board's own pool. `project` is the working folder and import paths of a `.py` model."""

    def __init__(self, board: Board, project: Message | None) -> None:
        self._board, self._project = board, project

    def take(self, kind: ProcessKind, timeout_s: float, *, new: bool = False) -> Connection:
        # Only this machine knows the entry points of backends.
        wanted = {
            "backend": registry.address_of(kind.backend),
            "threads": kind.threads,
            "purpose": kind.purpose,
        }
        process = self._board.link.call(
            "take", "starting an engine", kind=wanted, project=self._project, timeout_s=timeout_s, new=new
        )
        return _BoardConnection(self._board, process)

    def give_back(self, connection: Connection, rss_mb: float | None = None) -> None:
        assert isinstance(connection, _BoardConnection)
        connection.end("give_back", rss_mb=rss_mb)

    def discard(self, connection: Connection) -> None:
        connection.close()


class _BoardConnection(Connection):
    """Carries requests to an engine on a board, which watches it for crashes and hangs."""

    isolated = True
    # The second request travels while the first is computed.
    depth = 2

    def __init__(self, board: Board, process: int) -> None:
        self._board, self._link, self._process = board, board.link, process
        self._failed = self._ended = False

    @property
    def usable(self) -> bool:
        return self._link.is_open and not (self._failed or self._ended)

    def post(self, request: Message, doing: str, timeout_s: float) -> Receive:
        try:
            number = self._link.post(
                "request", process=self._process, message=request, doing=doing, timeout_s=timeout_s
            )
        except TypeError as error:
            raise InputError(f"The model's inputs cannot be sent to it: {error}.") from None
        return partial(self._receive, number, request["op"], doing)

    def _receive(self, number: int, op: str, doing: str, answer: Ask | None) -> Any:
        try:
            value = self._link.wait(number, doing, answer)
        except BaseException:
            self._failed = True
            raise
        return self._originals(value) if op in ("module_files", "loaded_files") else value

    def _originals(self, files: Sequence[str]) -> list[str]:
        return [str(path) for path in map(self._board.transfer.original, files) if path]

    def run_for(self, seconds: float) -> bool:
        """Returns at once, since calls are not sliced over a link."""
        return True

    def last_output(self) -> str:
        with suppress(InferError):
            return str(self._link.call("last_output", "reading an engine's output", process=self._process))
        return ""

    def forget_output(self) -> None:
        """Does nothing, since the board's own pool forgets it."""

    def suspend(self) -> None:
        self._link.tell("suspend", process=self._process)

    def close(self) -> None:
        self.end("discard")

    def end(self, op: str, **arguments: Any) -> None:
        if not self._ended:
            self._ended = True
            self._link.tell(op, process=self._process, **arguments)
