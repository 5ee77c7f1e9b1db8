"""The process of the other side's pytest: its start, the requests to it, and its end."""

from __future__ import annotations

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_infer import processes
from pytest_infer.child.server import Message
from pytest_infer.comparison.revision.servers import Servers
from pytest_infer.comparison.revision.startup import _infer_connections, _infer_script_reads, sitecustomize
from pytest_infer.comparison.revision.watchdog import Watchdog
from pytest_infer.engine.process import ChildProcess
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError, InputError
from pytest_infer.processes import Process

_TEARDOWN_S = 30
_LOOK_S = 0.5


class OtherPytest:
    """The pytest of the revision that `title` names. It can be started again after it has ended.

    It is never suspended, since the servers of its fixtures must answer while its model is timed in pairs.
    """

    _step_file: Path
    _connections_file: Path
    _progress_file: Path
    _watchdog: Watchdog

    def __init__(self, session: Session, title: str) -> None:
        self._session, self._title = session, title
        self._process: ChildProcess | None = None
        self._servers = Servers()
        self._is_stopping = self._holds_fixtures = False
        self._next_look_s = 0.0
        self.listing: Message = {}
        """What it collected."""

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.alive and not self._is_stopping)

    def start(self, python: str | None, variables: Mapping[str, str], request: Message) -> Message:
        """Starts it under `python`, or else this interpreter, and returns what it collected."""
        self.close()
        self._session.progress.show(f"collecting the tests of {self._title}")
        # Another interpreter may have only a runtime, so it finds pytest and our libraries here if need be.
        libraries = [path for path in sys.path if Path(path).name.endswith("-packages")] if python else []
        self.listing = {}
        folder = Path(tempfile.mkdtemp(prefix="other-side-", dir=self._session.scratch_folder))
        self._step_file, self._connections_file = folder / "step", folder / "connections"
        self._step_file.touch()
        self._progress_file = folder / "progress"
        self._process = ChildProcess(
            python or sys.executable,
            {
                **variables,
                _infer_connections.VARIABLE: str(self._connections_file),
                _infer_script_reads.VARIABLE: str(self._connections_file) + "-reads",
            },
            libraries,
            self._tick,
            boot=Path(__file__).with_name("boot.py"),
            subject=f"The pytest of {self._title}",
        )
        start = request | {"cpus": self._session.inventory.cpus, "step_file": str(self._step_file)}
        start["progress_file"] = str(self._progress_file)
        start["leases"] = str(self._session.scratch_folder / f"leases-{os.getpid()}")
        try:
            listing = self._exchange(start, "collecting its tests")
            problem = listing["problem"]
            if problem and listing["see_output"]:
                problem += self._process.last_output()
        except EngineError as error:
            problem = str(error)
        if problem:
            self.close()
            fix = "--infer-baseline-python=PATH, an interpreter that has them"
            if python:
                fix = f"{python} those, and pytest-infer too if it is another version of Python"
            raise InputError(
                f"The tests of {self._title} cannot be collected, so there is nothing to compare with. If "
                f"that revision needs other packages, give {fix}. If it is broken, name another revision, or "
                f"run once with --infer-against= to switch the comparison off.\n{problem}"
            )
        self.listing = listing
        return listing

    def request(self, request: Message, doing: str, answer: Callable[[], Message] = dict) -> Message:
        """Its reply to `request`. `answer` gives the candidate's samples, if it asks for them.

        Raises EngineError if it crashes, if a fixture blocks, or if it uses a server of the candidate's.
        """
        self.release_fixtures()
        self._session.progress.show(f"{doing} at {self._title}")
        reply = self._exchange(request, doing, answer)
        if address := self._servers.reached_candidates():
            self.release_fixtures()
            raise EngineError(
                f"It reached {address}, a server that the candidate's tests started, so that server would be "
                "compared with itself. Have the fixture take a free address, as by binding port 0, so that "
                "each side runs a server of its own."
            )
        return reply

    def release_fixtures(self) -> None:
        """Has the last case's fixtures torn down, if they were kept up for its pairs."""
        if self._holds_fixtures and self.is_running:
            self._holds_fixtures = False
            self._exchange({"op": "release"}, "tearing down its fixtures")

    def close(self) -> None:
        """Ends it, once its fixtures have had their teardown."""
        if (process := self._process) is None:
            return
        try:
            with suppress(EngineError):
                self.release_fixtures()
                if self.is_running and self.listing:
                    self._exchange({"op": "quit"}, "ending")
            if self._is_stopping:
                process.wait(_TEARDOWN_S)
        finally:
            self._process, self._is_stopping, self._holds_fixtures = None, False, False
            process.close()

    def _exchange(self, request: Message, doing: str, answer: Callable[[], Message] = dict) -> Message:
        assert self._process

        def respond(question: object) -> Message:
            if question != "hold":
                return answer()
            self._servers.look(self._family())
            self._holds_fixtures = self._servers.reached_its_own()
            return {"hold": self._holds_fixtures}

        self._progress_file.unlink(missing_ok=True)
        self._servers.begin(self._connections_file)
        self._watchdog = Watchdog(self._step_file, self._session.timeout_s, self._family())
        # Its engines have their own time limits, and its tests may take as long as the candidate's may.
        channel = replace(self._process.channel(doing, math.inf), cancel=self._stop)
        reply = channel.request(request, respond)
        self._servers.look(self._family())
        return reply

    def _stop(self) -> None:
        """Starts its teardown. Only `close` waits for that, so an interrupted run reports first."""
        assert self._process
        self._is_stopping = True
        self._process.terminate()

    def _tick(self) -> None:
        self._session.progress.tick()
        if time.monotonic() < self._next_look_s:
            return
        self._next_look_s, family = time.monotonic() + _LOOK_S, self._family()
        with suppress(OSError, ValueError):
            if text := self._progress_file.read_text(encoding="utf-8"):
                self._session.progress.show(f"at {self._title}: {text}")
        self._servers.look(family)
        if step := self._watchdog.blocked_step(family):
            raise EngineError(
                f"The pytest of {self._title} was blocked for {self._session.timeout_s:.3g} s in {step}, so "
                "it was stopped. It runs while the candidate's fixtures are up, and cannot take a lock that "
                f"those hold. Skip that lock where the variable {sitecustomize.VARIABLE} is set, and merge "
                "that first. If it only needs longer, raise --infer-timeout."
            )

    def _family(self) -> list[Process]:
        assert self._process
        return processes.family(self._process.pid, processes.running())
