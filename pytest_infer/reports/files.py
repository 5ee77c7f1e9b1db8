"""Writes results to a file, in the format of its suffix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pytest_infer.assets import atomic, results_file
from pytest_infer.errors import InputError
from pytest_infer.results import Result

_FORMATS = {".json": results_file.render}


def require_writable(path: Path) -> None:
    """Finds out before the run what would otherwise lose its results."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"The report {path} has no known format. End its name with {' or '.join(_FORMATS)}.")
    if path.is_dir():
        raise InputError(f"The report {path} is a folder. Give --infer-report a file.")
    with _explained(path):
        atomic.require_writable(path.parent)


def write(path: Path, results: Sequence[Result], machine: Mapping[str, str]) -> None:
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, _FORMATS[path.suffix.lower()](results, machine))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The report {path} cannot be written: {error.strerror}. Give --infer-report another path."
        ) from None
