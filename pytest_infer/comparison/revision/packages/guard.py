"""Stops a process of the other side that imports the candidate's version of a package, and notes which.

This file is copied into the overlay as `sitecustomize.py`, so each Python process of the other side runs it,
also an engine, and a script that a fixture starts. It imports only the standard library.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

NOTES_VARIABLE = "PYTEST_INFER_WANTED_PACKAGES"
WATCHED, SUPPLIED = "watched.json", "supplied"
"""Beside the overlay: the packages of each module, and a folder with a mark for each that is installed."""


class OtherVersionWanted(BaseException):
    """It is no `Exception`, so that no fallback in the user's code can run and leave its files behind."""


class _Guard:
    """Finds the watched modules, and refuses to load them. Libraries look for many that they never load."""

    def __init__(self, packages: dict[str, list[str]], notes: str) -> None:
        self._packages, self._notes = packages, Path(notes)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._packages:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        with self._notes.open("a", encoding="utf-8") as notes:
            print(*self._packages[spec.name], file=notes)
        raise OtherVersionWanted(f"The other revision pins another version of {spec.name}.")

    def exec_module(self, module: ModuleType) -> None:
        """Python requires it of a loader, and `create_module` keeps it from being reached."""

    def stay_first(self, event: str, arguments: tuple[Any, ...]) -> None:
        """pytest puts its finder first, which would load any library that also has a pytest plugin."""
        if event == "exec" and self in sys.meta_path[1:]:
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]


def _install(home: Path, notes: str) -> None:
    watched = json.loads((home / WATCHED).read_text(encoding="utf-8"))
    supplied = {mark.name for mark in (home / SUPPLIED).iterdir()}
    if waiting := {module: names for module, names in watched.items() if not supplied.issuperset(names)}:
        guard = _Guard(waiting, notes)
        sys.meta_path.insert(0, guard)
        sys.addaudithook(guard.stay_first)


def _run_the_hidden_one(folder: str) -> None:
    """A distribution or a user may have a sitecustomize of their own, which this file hides."""
    later = sys.path[sys.path.index(folder) + 1 :] if folder in sys.path else []
    if (spec := PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if NOTES_VARIABLE in os.environ:
        _install(Path(__file__).parents[1], os.environ[NOTES_VARIABLE])
    _run_the_hidden_one(str(Path(__file__).parent))
