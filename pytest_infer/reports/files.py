"""Writes a run to a file, in the format that the file's suffix names."""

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

# Only the chosen format's module is imported. The first suffix that matches wins, so ".json" follows the
# longer suffixes that end in it.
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
    """Raises if the report cannot be written. Call it before the run, so that no results are lost."""
    _renderer(path)
    with _as_input_error(path):
        if path.is_dir():
            raise InputError(f"The report {path} is a folder. Name a file.")
        atomic.require_writable(path.resolve().parent)


def shows_history(path: Path) -> bool:
    return path.suffix.lower() != ".json"


def write(path: Path, run: Run) -> None:
    render = _renderer(path)
    try:
        content = render(run)
    except (ValueError, OverflowError) as error:
        # Values near the largest float overflow an axis or a change of unit.
        raise InputError(
            f"The report {path} cannot show these values ({error}). Write a .json or .csv report instead."
        ) from None
    with _as_input_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            atomic.write_text(path, content)
        else:
            atomic.write_bytes(path, content)


def _renderer(path: Path) -> _Render:
    # The added dot lets a file named just bencher.json match ".bencher.json".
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
    # Under -W error, a library's deprecation warning on import would stop the run.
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
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The report {path} cannot be written: {error.strerror}. Choose another path."
        ) from None
