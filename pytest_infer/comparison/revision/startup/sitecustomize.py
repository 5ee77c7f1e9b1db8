"""Keeps a Python process of the other revision from running the working tree's code, or changing its files.

This folder is on the other side's PYTHONPATH, so Python runs this file in each of its processes, also in a
script that a fixture starts. It must work in any interpreter, so it imports only the standard library.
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
from typing import Any

VARIABLE = "PYTEST_INFER_OTHER_SIDE"


class WorkingTreeImported(BaseException):
    """It is no `Exception`, so that no `except` in the user's code can hide it."""


class _Redirector:
    """Sends each import from the working tree, or from its installed copy, to the checkout."""

    def __init__(self, tree: str, checkout: str, exempt: list[str], installed: dict[str, list[str]]) -> None:
        self._tree, self._checkout = Path(tree), Path(checkout)
        self._exempt = [Path(path).resolve() for path in (checkout, *exempt)]
        self._installed = installed

    def in_checkout(self, path: str) -> str | None:
        """The checkout's counterpart of a path in the working tree, and None for any other path."""
        real = Path(path).resolve()
        if not real.is_relative_to(self._tree) or any(map(real.is_relative_to, self._exempt)):
            return None
        # An ignored module is linked into the checkout.
        if Path(path).absolute() == self._checkout / real.relative_to(self._tree):
            return None
        # A virtual environment, and the interpreter with it, often lies inside the working tree.
        inner = real.relative_to(self._tree)
        folders = (self._tree / parent for parent in (inner, *inner.parents) if parent.parts)
        if any((folder / mark).exists() for folder in folders for mark in ("pyvenv.cfg", "conda-meta")):
            return None
        return str(self._checkout / inner)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "pytest_infer":
            return None
        if name in self._installed:
            return self._required(name, self._installed[name])
        # Only the finders after this one are asked, so that pytest's own still rewrites the tests'
        # assertions.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                return self._redirected(name, spec)
        return None

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuses code that reaches the working tree in any other way, such as by an absolute path."""
        file = getattr(arguments[0], "co_filename", "") if event == "exec" else ""
        if file.startswith(os.sep) and self.in_checkout(file):
            raise WorkingTreeImported(
                f"The other revision ran {file}, which is the working tree's, so it would be compared with "
                "itself. Find that file relative to __file__, and not by an absolute path."
            )

    def _redirected(self, name: str, spec: ModuleSpec) -> ModuleSpec:
        places = list(
            spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        )
        if not any(moved := [self.in_checkout(place) for place in places if os.path.exists(place)]):  # noqa: PTH110
            return spec
        for place in (Path(each) for each in moved if each):
            # An editable install may map a package to a folder of another name.
            if (file := place / "__init__.py" if place.is_dir() else place).is_file():
                found = importlib.util.spec_from_file_location(name, file)
                assert found
                return found
        return self._required(name, [str(Path(each).parent) for each in moved if each])

    def _required(self, name: str, folders: list[str]) -> ModuleSpec:
        if (spec := PathFinder.find_spec(name, folders)) is None:
            raise ModuleNotFoundError(f"No module named {name!r} in the other revision", name=name)
        if spec.origin is None and spec.submodule_search_locations:
            # A namespace package would search sys.path again, and find the working tree.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


def _install() -> None:
    settings = json.loads(os.environ[VARIABLE])
    redirector = _Redirector(**settings["imports"])
    sys.path[:] = [(entry and redirector.in_checkout(entry)) or entry for entry in sys.path]
    sys.meta_path.insert(0, redirector)
    sys.addaudithook(redirector.audit)
    # In a fork this folder may not be on the import path.
    spec = PathFinder.find_spec("_infer_write_guard", [str(Path(__file__).parent)])
    assert spec
    assert spec.loader
    spec.loader.exec_module(guard := importlib.util.module_from_spec(spec))
    sys.addaudithook(guard.WriteGuard(**settings["writes"]).audit)


def _run_the_hidden_one() -> None:
    """A distribution or a user may have a sitecustomize of their own, which this file hides."""
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if VARIABLE in os.environ and not __name__.startswith("pytest_infer."):
    _install()
if __name__ == "sitecustomize":
    importlib.import_module("_infer_connections").install()
    importlib.import_module("_infer_script_reads").install()
    _run_the_hidden_one()
