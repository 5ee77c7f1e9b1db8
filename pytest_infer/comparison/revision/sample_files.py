"""Notes which files the other side's tests make their samples of, to tell changed data from changed code."""

from __future__ import annotations

import filecmp
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_infer.child.server import module_files

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_READERS = f"{_PACKAGE}datasets{os.sep}"
# These hold no samples. They say how samples are prepared, as code does.
_CODE_SUFFIXES = (".py", ".pyc", ".so", ".yaml", ".yml", ".toml", ".ini", ".cfg")
# A test reads these beside its samples, and a change often retrains its model together with its code.
_MODEL_SUFFIXES = (".onnx", ".tflite", ".ckpt", ".gguf", ".keras", ".pb", ".pth")


class SampleFiles:
    """The files that the checkout's code, or a dataset, has opened in this process."""

    def __init__(self, checkout: Path, tree: Path) -> None:
        self._checkout, self._tree = f"{checkout}{os.sep}", tree
        self._by_code: set[str] = set()
        self._by_dataset: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._note)

    def begin_case(self) -> None:
        """Forgets what the datasets of earlier cases read."""
        self._by_dataset.clear()

    def was_written(self, file: Path) -> bool:
        return os.path.abspath(file) in self._written  # noqa: PTH100 - The log does not follow links.

    def has_other_data(self) -> bool:
        """True if a data file among them is not the same in the work tree."""
        read = (self._by_code | self._by_dataset) - self._written
        return self._any_differs(file for file in read if not file.endswith(_CODE_SUFFIXES + _MODEL_SUFFIXES))

    def has_other_code(self) -> bool:
        """True if an imported module, or a file of settings among them, is not the same in the work tree."""
        settings = [file for file in self._by_code - self._written if file.endswith(_CODE_SUFFIXES)]
        return self._any_differs([*module_files(), *settings])

    def _any_differs(self, files: Iterable[str]) -> bool:
        pairs = (
            (Path(file), self._tree / file.removeprefix(self._checkout))
            for file in files
            if file.startswith(self._checkout) and "/__pycache__/" not in file
        )
        return any(own.is_file() and not _is_same(own, candidates) for own, candidates in pairs)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        # An error here would fail the user's own call, as when the working folder has been deleted.
        with suppress(OSError, TypeError, ValueError):
            if (log := self._log_for(sys._getframe(1))) is not None:
                file = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
                (self._written if arguments[2] & (os.O_WRONLY | os.O_TRUNC) else log).add(file)

    def _log_for(self, frame: FrameType | None) -> set[str] | None:
        """The log for an `open` from this frame. None if pytest or this plugin has its own reason for it."""
        while frame:
            if (caller := frame.f_code.co_filename).startswith(_PACKAGE):
                return self._by_dataset if caller.startswith(_READERS) else None
            if caller.startswith(self._checkout):
                return self._by_code
            frame = frame.f_back
        return None


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False
