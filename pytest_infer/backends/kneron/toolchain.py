"""Finds the interpreter of Kneron's toolchain, and talks to our script in it."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pytest_infer.errors import EngineError, Unavailable

_IN_THE_IMAGE = ("/workspace/miniconda/envs/onnx1.13/bin/python", "/workspace/miniconda/bin/python")
_SCRIPT = Path(__file__).with_name("script.py")
_ANSWER = b"pytest-infer "
_OLDEST = (0, 23)
_EXIT_S = 10
_ADVICE = "Run pytest in the image kneron/toolchain, or set KNERON_PYTHON to the interpreter that has ktc."


class Toolchain:
    """The toolchain's interpreter, running `script.py`. It reads and writes files only in `folder`."""

    def __init__(self) -> None:
        python = _interpreter()
        self._scratch = tempfile.TemporaryDirectory(prefix="pytest-infer-kneron-")
        self.folder = Path(self._scratch.name)
        # The script is copied: a container may see only this folder, and our modules could shadow ktc's.
        script = shutil.copyfile(_SCRIPT, self.folder / _SCRIPT.name)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        # ktc starts `python` by name.
        environment["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        try:
            self._process = subprocess.Popen(
                [python, "-u", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=self.folder,
                env=environment,
            )
        except OSError as error:
            self._scratch.cleanup()
            raise Unavailable(f"{python} cannot be started: {error.strerror}. {_ADVICE}") from None

    def ask(self, step: str, **arguments: object) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        with suppress(BrokenPipeError):
            requests.write(json.dumps({"step": step, **arguments}).encode() + b"\n")
            requests.flush()
        # A wrapper around the interpreter may print too.
        line = next((line for line in answers if line.startswith(_ANSWER)), None)
        if line is None:
            status = self._process.wait()
            ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineError(f"Kneron's toolchain {ending} when asked to {step}.")
        answer = json.loads(line.removeprefix(_ANSWER))
        if "error" in answer:
            raise EngineError(f"Kneron's toolchain could not {step}: {answer['error']}")
        return answer["value"]

    def close(self) -> None:
        try:
            # Closing stdin ends the script, even in a container that a signal would not reach.
            self._process.communicate(timeout=_EXIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        # A container may leave files of another user.
        with suppress(OSError):
            self._scratch.cleanup()


def toolchain_version() -> str:
    """The toolchain's version. Raises Unavailable if there is no usable toolchain."""
    return _version_of(_interpreter())


@cache
def _version_of(python: Path) -> str:
    with closing(Toolchain()) as toolchain:
        try:
            stated = toolchain.ask("probe")["version"]
        except EngineError as error:
            raise Unavailable(f"{python} cannot run the toolchain. {error}\n{_ADVICE}") from None
    if not (found := re.search(r"(\d+)\.(\d+)(\.\d+)?", stated)):
        return "unknown"
    if (int(found[1]), int(found[2])) < _OLDEST:
        raise Unavailable(f"Kneron's toolchain is at {found[0]}. Pull an image of 0.23 or later.")
    return found[0]


def _interpreter() -> Path:
    named = os.environ.get("KNERON_PYTHON")
    for candidate in [named] if named else _IN_THE_IMAGE:
        if path := shutil.which(candidate):
            return Path(path).absolute()
    where = f" at KNERON_PYTHON={named}" if named else ""
    raise Unavailable(f"There is no Kneron toolchain{where}. {_ADVICE}")
