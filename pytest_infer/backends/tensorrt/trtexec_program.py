"""Finds the trtexec program, and runs it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_infer.errors import EngineError, Unavailable
from pytest_infer.importers.trtexec import queries

_ON_JETSON = "/usr/src/tensorrt/bin/trtexec"


@dataclass(frozen=True)
class Program:
    """An installed trtexec, with its version and the flags that it accepts. Get it from `find`."""

    path: str
    version: str
    flags: frozenset[str]

    def known(self, *arguments: str) -> list[str]:
        """Those of the arguments that this release has."""
        return [argument for argument in arguments if argument.partition("=")[0] in self.flags]

    def run(self, arguments: list[str], folder: Path) -> str:
        """Runs in `folder`, and returns the log. Use relative paths: trtexec splits at commas and colons."""
        log = _output([self.path, *arguments], folder)
        if (failure := queries.failure_of(log)) is None:
            return log
        if "Cannot create DLA engine" in failure:
            raise Unavailable(f"trtexec finds no such DLA core: {failure}")
        raise EngineError(f"trtexec {' '.join(arguments)} failed:\n{failure}")


@cache
def find() -> Program:
    named = os.environ.get("TRTEXEC")
    path = shutil.which(named) if named else shutil.which("trtexec") or shutil.which(_ON_JETSON)
    if path is None:
        where = f"at TRTEXEC={named}" if named else f"on PATH or at {_ON_JETSON}"
        raise Unavailable(
            f"There is no trtexec {where}. Install TensorRT, or set TRTEXEC to the program's path."
        )
    path = str(Path(path).absolute())
    text = _output([path, "--help"], None)
    if "--onnx" not in text:
        raise Unavailable(f"{path} does not start: {text.strip()[-300:]}")
    return Program(path, queries.version_of(text), frozenset(re.findall(r"^\s*(--\w+)", text, re.M)))


def describe_version() -> str:
    return f"tensorrt {find().version}"


def _output(command: list[str], folder: Path | None) -> str:
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    killed = f"\n[E] trtexec was killed by signal {-done.returncode}" if done.returncode < 0 else ""
    return done.stdout.decode(errors="replace") + killed
