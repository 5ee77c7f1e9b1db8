"""The variables under which a process runs the checkout's code, and only reads the working tree's files."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pytest_infer.comparison.revision import git, landlock
from pytest_infer.comparison.revision.startup import sitecustomize
from pytest_infer.comparison.revision.untracked import Untracked, is_environment

STARTUP_FILE = Path(sitecustomize.__file__)
_SOURCE_FOLDERS = ("src", ".", "lib", "python")
# Both sides may fill the caches that these name, as with a model from a hub.
_CACHE_VARIABLES = re.compile(
    r"(XDG|HF|HUGGINGFACE|TRANSFORMERS|TORCH|TRITON|NUMBA|CUDA|KERAS|MPL|PIP|UV)\w*(HOME|CACHE|DIR|PATH)"
)


@dataclass(frozen=True, kw_only=True)
class Places:
    """The folders of a comparison."""

    checkout: Path
    entry: Path
    """The entry of the cache that holds the checkout."""
    cache: Path
    temporary: Path
    """The other side's own temporary folder."""


def variables(
    start: Mapping[str, str], files: Untracked, places: Places, python: str | None
) -> dict[str, str]:
    """The other side's variables. `start` has pytest's, from before any conftest could change them."""
    tree, checkout = files.tree, places.checkout
    caches = _caches(start, places.cache, python, tree)
    inherited = {
        name: value
        for name, value in git.without_local(start).items()
        if not name.startswith(("PYTEST_XDIST", "PYTEST_DEBUG_TEMPROOT"))
    }
    # The home folder may be a work tree, and it holds the user's packages and caches.
    inherited |= {
        name: _own(value, tree, checkout, caches) for name, value in inherited.items() if name != "HOME"
    }
    # Coverage slows the code that it traces, so it must trace both sides or neither.
    inherited |= {
        name: value for name, value in os.environ.items() if name.startswith(("COV_CORE_", "COVERAGE_"))
    }
    inherited |= dict.fromkeys(("COVERAGE_FILE", "COV_CORE_DATAFILE"), str(places.temporary / ".coverage"))
    paths = [Path(entry).absolute() for entry in start.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if python:
        # Anything outside the project would hand the other interpreter this one's runtime.
        inherited.pop("PYTHONHOME", None)
        paths = [path for path in paths if path.resolve().is_relative_to(tree)]
    imports = {
        "tree": str(tree),
        "checkout": str(checkout),
        "exempt": [str(Path(__file__).parents[2]), str(places.cache)],
        "installed": _installed_copies(tree, checkout),
    }
    writes = {
        "own": [places.entry, places.temporary],
        "protected": [tree, *files.outside.values()],
        "caches": caches,
    }
    return inherited | {
        "TMPDIR": str(places.temporary),
        "PYTHONPATH": os.pathsep.join(map(str, [STARTUP_FILE.parent, *paths])),
        sitecustomize.VARIABLE: json.dumps({"imports": imports, "writes": writes}, default=str),
    }


def guarded_folders(variables: Mapping[str, str]) -> dict[str, list[Path]]:
    """The `own`, `protected` and `caches` folders of a process that has these variables."""
    writes = json.loads(variables[sitecustomize.VARIABLE])["writes"]
    return {kind: list(map(Path, folders)) for kind, folders in writes.items()}


def protect_from_native_code(variables: Mapping[str, str]) -> None:
    """Extends the write guard beyond Python, for this thread and all that it starts."""
    folders = guarded_folders(variables)
    landlock.protect(folders["protected"], [*folders["own"], *folders["caches"]])


def is_needless_refusal(failure: str, variables: Mapping[str, str]) -> bool:
    """True if Landlock refused only writes to folders above a protected one, which it cannot allow."""
    folders = guarded_folders(variables)
    named = re.findall(r"Permission denied: '(/[^']*)'|(/[^\s'\":]+)'?: Permission denied", failure)
    refused = [Path("".join(groups)).resolve() for groups in named]
    return bool(refused) and not any(
        path.is_relative_to(root) for path in refused for root in folders["protected"]
    )


def _caches(start: Mapping[str, str], cache: Path, python: str | None, tree: Path) -> list[Path]:
    named = (value for name, value in start.items() if _CACHE_VARIABLES.fullmatch(name))
    environments = [sys.prefix, *([str(Path(python).parents[1])] if python else [])]
    folders = (str(cache.absolute()), os.path.expanduser("~/.cache"), *environments, *named)  # noqa: PTH111
    real = {Path(os.path.realpath(each)) for each in folders if each.startswith(os.sep)}
    return sorted(folder for folder in real if not tree.is_relative_to(folder))


def _own(value: str, tree: Path, checkout: Path, caches: Sequence[Path]) -> str:
    """The checkout's path, if a variable such as GITHUB_WORKSPACE names a file or folder of the project."""
    if not value.startswith(os.sep) or os.pathsep in value:
        return value
    # A link that leads out of the work tree is one of its files all the same.
    for path in (Path(os.path.realpath(value)), Path(os.path.normpath(value))):
        if path.is_relative_to(tree) and not any(map(path.is_relative_to, caches)):
            inner = path.relative_to(tree)
            if not any(is_environment(str(tree / each)) for each in (inner, *inner.parents[:-1])):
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
