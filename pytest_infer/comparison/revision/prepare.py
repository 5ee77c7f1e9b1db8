"""Runs the commands of `infer_prepare`, which fetch, export or build what a commit's checkout lacks."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.child.linux import GroupGuard
from pytest_infer.errors import InputError
from pytest_infer.settings.secrets import struck

_POLL_S = 0.2
_TAIL_BYTES, _TAIL_LINES = 8192, 20


class CommandFailed(InputError):
    """A command could not start, failed or took too long. The message completes "The command ..."."""


@dataclass(frozen=True)
class Preparation:
    """The candidate's `infer_prepare`."""

    commands: Sequence[str]
    folder: Path
    """pytest's rootdir, relative to the work tree."""
    timeout_s: float

    @property
    def key(self) -> dict[str, object]:
        """What tells a prepared checkout from others of the same commit."""
        return {"prepare": list(self.commands), "in": str(self.folder)} if self.commands else {}

    def run(
        self,
        checkout: Path,
        python: str,
        variables: Mapping[str, str],
        title: str,
        tick: Callable[[], None],
        restrict: Callable[[], None] | None = None,
    ) -> None:
        """Runs the commands in order, until one fails. `restrict` is as in `run_command`."""
        place = checkout / self.folder
        folder = next(each for each in (place, *place.parents) if each.is_dir())
        # A Makefile's `python` must be the other side's too.
        search = os.pathsep.join([str(Path(python).parent), variables.get("PATH", os.defpath)])
        variables = {**variables, "PATH": search, "PWD": str(folder)}
        for command in self.commands:
            program, *arguments = shlex.split(command)
            words = [python if program == "python" else program, *arguments]
            try:
                run_command(words, folder, variables, self.timeout_s, tick, restrict)
            except CommandFailed as error:
                raise InputError(
                    struck(
                        f"infer_prepare failed in the checkout of {title}, so there is nothing to compare "
                        "with. Its commands run with no shell, among that revision's tracked files only. "
                        "Correct the command, or if that revision does not need it, run once with "
                        f"--infer-prepare= alone.\n`{command}` {error}"
                    )
                ) from None


def run_command(
    words: Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
    timeout_s: float,
    tick: Callable[[], None],
    restrict: Callable[[], None] | None = None,
) -> None:
    """Runs a program to its end. No process that it started outlasts it, or outlasts pytest.

    `restrict` takes rights from a thread, which then starts the program, so that pytest keeps its own.
    """
    with tempfile.TemporaryFile() as output, ThreadPoolExecutor(1, initializer=restrict) as thread:
        try:
            process = thread.submit(
                subprocess.Popen[bytes],
                words,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ).result()
        except OSError as error:
            raise CommandFailed(f"cannot be started: {error.strerror}.") from None
        if (status := _wait(process, timeout_s, tick)) == 0:
            return
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
    if status is None:
        ending = f"was stopped after {timeout_s:.3g} s. If it needs longer, raise --infer-build-timeout."
    else:
        ending = f"exited with status {status}." if status > 0 else f"was killed by signal {-status}."
    tail = "".join(f"\n  {line}" for line in lines[-_TAIL_LINES:])
    raise CommandFailed(f"{ending} Its last output:{tail}" if tail else ending)


def _wait(process: subprocess.Popen[bytes], timeout_s: float, tick: Callable[[], None]) -> int | None:
    """The exit status, or None if the time ran out."""
    guard, deadline_s = GroupGuard(process.pid), time.monotonic() + timeout_s
    try:
        while time.monotonic() < deadline_s:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_S)
            tick()
        return None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        guard.close()
