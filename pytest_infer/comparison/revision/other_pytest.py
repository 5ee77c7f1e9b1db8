"""The process of the other side's pytest: its start, the requests to it, and its end."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_infer.child.server import Message
from pytest_infer.engine.process import ChildProcess
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError, InputError

_QUIT_S = 30


class OtherPytest:
    """The pytest of the revision that `title` names. It can be started again after it has ended."""

    def __init__(self, session: Session, title: str) -> None:
        self._session, self._title = session, title
        self._process: ChildProcess | None = None
        self.listing: Message = {}
        """What it collected."""

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.alive)

    def start(self, python: str | None, variables: Mapping[str, str], request: Message) -> Message:
        """Starts it under `python`, or else this interpreter, and returns what it collected."""
        self.close()
        self._session.progress.show(f"collecting the tests of {self._title}")
        # Another interpreter may have only a runtime, so it finds pytest and our libraries here if need be.
        libraries = [path for path in sys.path if Path(path).name.endswith("-packages")] if python else []
        self.listing = {}
        self._process = ChildProcess(
            python or sys.executable,
            variables,
            libraries,
            self._session.progress.tick,
            boot=Path(__file__).with_name("boot.py"),
            subject=f"The pytest of {self._title}",
        )
        start = request | {"cpus": self._session.inventory.cpus}
        start["leases"] = str(self._session.scratch_folder / f"leases-{os.getpid()}")
        try:
            listing = self.request(start, "collecting its tests")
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
        """Its reply to `request`. `answer` gives the candidate's samples, if it asks for them."""
        assert self._process
        self._session.progress.show(f"{doing} at {self._title}")
        # Its engines have their own time limits, and its tests may take as long as the candidate's may.
        reply = self._process.channel(doing, math.inf).request(request, lambda question: answer())
        self._process.suspend()
        return reply

    def close(self) -> None:
        if process := self._process:
            self._process = None
            # This gives its fixtures their teardown.
            with suppress(EngineError):
                if process.alive and self.listing:
                    process.channel("ending", _QUIT_S).request({"op": "quit"})
            process.close()
