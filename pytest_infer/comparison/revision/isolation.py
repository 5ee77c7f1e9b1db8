"""The variables under which a process runs the checkout's code, and never the working tree's."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pytest_infer.comparison.revision import git
from pytest_infer.comparison.revision.startup import sitecustomize

STARTUP_FILE = Path(sitecustomize.__file__)
_SOURCE_FOLDERS = ("src", ".", "lib", "python")


def variables(
    start: Mapping[str, str], tree: Path, checkout: Path, cache: Path, *, own_python: bool
) -> dict[str, str]:
    """The other side's variables. `start` has pytest's, from before any conftest could change them."""
    inherited = {
        name: value for name, value in git.without_local(start).items() if not name.startswith("PYTEST_XDIST")
    }
    # The home folder may be a work tree, and it holds the user's packages and caches.
    inherited |= {name: _own(value, tree, checkout) for name, value in inherited.items() if name != "HOME"}
    # Coverage slows the code that it traces, so it must trace both sides or neither.
    inherited |= {
        name: value for name, value in os.environ.items() if name.startswith(("COV_CORE_", "COVERAGE_"))
    }
    paths = [Path(entry).absolute() for entry in start.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if not own_python:
        # Anything outside the project would hand the other interpreter this one's runtime.
        inherited.pop("PYTHONHOME", None)
        paths = [path for path in paths if path.resolve().is_relative_to(tree)]
    guard = {
        "tree": str(tree),
        "checkout": str(checkout),
        "exempt": [str(Path(__file__).parents[2]), str(cache)],
        "installed": _installed_copies(tree, checkout),
    }
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, [STARTUP_FILE.parent, *paths])),
        sitecustomize.VARIABLE: json.dumps(guard),
    }


def _own(value: str, tree: Path, checkout: Path) -> str:
    """The checkout's path, if a variable such as GITHUB_WORKSPACE names a file or folder that git tracks."""
    if value.startswith(os.sep) and (path := Path(os.path.realpath(value))).is_relative_to(tree):
        inner = path.relative_to(tree)
        if git.names(checkout, "ls-files", "--", f":(literal){inner}"):
            return str(checkout / inner) + os.sep * value.endswith(os.sep)
    return value


def _installed_copies(tree: Path, checkout: Path) -> dict[str, Sequence[str]]:
    """For each package that `pip install .` copied from the work tree, where the checkout may have it."""
    found: dict[str, Sequence[str]] = {}
    for distribution in distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = urlsplit(origin.get("url", ""))
        project = Path(url2pathname(url.path)).resolve()
        if (
            url.scheme != "file"
            or not project.is_relative_to(tree)
            or origin.get("dir_info", {"editable": True}).get("editable")
        ):
            continue
        folders = [str((checkout / project.relative_to(tree) / each).resolve()) for each in _SOURCE_FOLDERS]
        names = {
            file.parts[0].removesuffix(".py") for file in distribution.files or () if file.suffix == ".py"
        }
        found |= {name: folders for name in names if name.isidentifier() and name != "pytest_infer"}
    return found
