"""Appends the Markdown report to the summary of a GitHub Actions step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_infer.reports import markdown
from pytest_infer.results import Result

# GitHub drops a larger summary whole, with what other programs wrote to it.
_MAX_BYTES = 1024 * 1024
# For a later command of the same step.
_SPARE_BYTES = 24 * 1024


def append(path: Path, results: Sequence[Result], machine: Mapping[str, str]) -> str | None:
    """Says why, if it could not. Nobody asked for this report, so that is no reason to fail the run."""
    try:
        with path.open("ab") as file:
            text = markdown.render(results, machine, _MAX_BYTES - _SPARE_BYTES - path.stat().st_size)
            if not text:
                return "it is full"
            file.write(f"\n\n{text}".encode())
    except OSError as error:
        return f"{path}: {error.strerror}"
    return None
