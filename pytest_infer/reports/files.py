"""Writes results to a file, in the format of its suffix."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.results.run import Run
from pytest_infer.storage import atomic

_Render = Callable[[Run], str | bytes]

# Modules are named, not imported, since a run needs few of them. A longer suffix comes before its ending.
_FORMATS = {
    ".bencher.json": "reports.dashboards:bencher",
    ".gab-bigger.json": "reports.dashboards:bigger_is_better",
    ".gab-smaller.json": "reports.dashboards:smaller_is_better",
    ".json": "results.results_file:render",
    ".md": "reports.pages.markdown:render",
    ".csv": "reports.csv:render",
    ".html": "reports.pages.html:render",
    ".pdf": "reports.pages.pdf:render",
}


def require_writable(path: Path) -> None:
    """Finds out before the run what would otherwise lose its results."""
    _renderer(path)
    with _explained(path):
        if path.is_dir():
            raise InputError(f"The report {path} is a folder. Name a file.")
        atomic.require_writable(path.resolve().parent)


def write(path: Path, run: Run) -> None:
    render = _renderer(path)
    try:
        content = render(run)
    except (ValueError, OverflowError) as error:
        # Figures near the largest float overflow an axis or a change of unit.
        raise InputError(
            f"The report {path} cannot show these figures ({error}). A .json or .csv report takes any."
        ) from None
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            atomic.write_text(path, content)
        else:
            atomic.write_bytes(path, content)


def _renderer(path: Path) -> _Render:
    # With the dot, a file called just bencher.json is Bencher's too.
    name = f".{path.name.lower()}" if path.suffix else ""
    if name.endswith(".gab.json"):
        raise InputError(
            f"The report {path} needs a direction, since github-action-benchmark takes one for a whole file. "
            "End its name with .gab-bigger.json for QPS and accuracy, or .gab-smaller.json for latency."
        )
    suffix = next((suffix for suffix in _FORMATS if name.endswith(suffix)), None)
    if suffix is None:
        known = ", ".join(sorted(_FORMATS, key=len))
        raise InputError(f"The report {path} has no known format. End its name with one of {known}.")
    module, _, function = _FORMATS[suffix].partition(":")
    # Under -W error, one library's deprecation in another would stop the run.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if suffix in (".html", ".pdf"):
            writer = import_optional(
                f"pytest_infer.{module}",
                "a library",
                extra=suffix[1:],
                advice="Or choose a format that needs none, such as .md.",
                needed_by=f"The report {path}",
                error=InputError,
            )
        else:
            writer = importlib.import_module(f"pytest_infer.{module}")
    render: _Render = getattr(writer, function)
    return render


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The report {path} cannot be written: {error.strerror}. Choose another path."
        ) from None
