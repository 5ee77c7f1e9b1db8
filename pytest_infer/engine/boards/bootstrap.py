"""The first of our code to run on a board. It checks the interpreter, fetches the rest, and starts the agent.

execnet sends this file as it is. It has to parse on any Python that execnet itself runs on.
"""

from __future__ import annotations

import io
import os
import platform
import shutil
import sys
import tempfile
import time
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

_OLDEST = (3, 8)
_UNUSED_FOR_S = 30 * 24 * 3600


def _enter(start: dict[str, Any]) -> None:
    os.environ.update(start["variables"])
    extra = start["variables"].get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [path for path in (*extra, *sys.path) if path]
    if start["folder"]:
        Path(start["folder"]).mkdir(parents=True, exist_ok=True)
        os.chdir(start["folder"])
    os.nice(start["nice"])


def _install(channel: Any, folder: Path) -> None:
    if not folder.is_dir():
        channel.send({"wants": "code"})
        archive = zipfile.ZipFile(io.BytesIO(channel.receive()))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            archive.extractall(draft)
            try:
                draft.rename(folder)
            except OSError:
                # Another worker may have been quicker.
                if not folder.is_dir():
                    raise
    os.utime(folder)
    for other in folder.parent.glob("[0-9a-f]" * 32):
        if time.time() - other.stat().st_mtime > _UNUSED_FOR_S:
            shutil.rmtree(other, ignore_errors=True)
    sys.path.insert(0, str(folder))


def _problem(channel: Any, start: dict[str, Any]) -> str | None:
    python = f"Python {platform.python_version()} at {sys.executable}"
    if sys.version_info < _OLDEST:
        return f"Its {python} is too old. Name one of 3.8 or newer, by adding //python=PATH to the spec."
    try:
        _enter(start)
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        cache = (base if base.is_absolute() else Path.home() / ".cache") / "pytest-infer"
        _install(channel, cache / "code" / start["digest"])
    except OSError as error:
        return (
            f"It cannot write to {error.filename or 'its cache'}: {error.strerror}. Make room there, "
            "or move its cache by adding //env:XDG_CACHE_HOME=DIR to the spec."
        )
    try:
        import_module("numpy")
    except ImportError as error:
        return f"Its {python} cannot import numpy ({error}). Install it, or add //python=PATH to the spec."
    return None


def main(channel: Any) -> None:
    start = channel.receive()
    problem = _problem(channel, start)
    if problem:
        channel.send({"problem": problem})
        return
    agent = import_module("pytest_infer.engine.boards.agent")
    channel.send({})
    agent.serve(channel, start["silence_s"])


if __name__ == "__channelexec__":
    main(globals()["channel"])
