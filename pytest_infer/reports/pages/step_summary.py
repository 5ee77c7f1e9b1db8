"""Appends the Markdown report to the summary of a GitHub Actions step."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.reports.pages import markdown
from pytest_infer.results.run import Run

# GitHub discards a larger summary, including what other programs wrote to it.
_MAX_BYTES = 1024 * 1024
# This much is left free for later commands of the same step.
_SPARE_BYTES = 24 * 1024


def append(path: Path, run: Run, exit_status: int) -> str | None:
    """Returns the reason if it could not append. It does not raise, since nobody asked for this report."""
    lead = "\n\n"
    if exit_status and not run.lacks_evidence and all(result.outcome != "failed" for result in run.results):
        lead += f"> **pytest ended with status {exit_status}**, though no case below failed. See its log.\n\n"
    try:
        with path.open("ab") as file:
            text = markdown.render(run, _MAX_BYTES - _SPARE_BYTES - path.stat().st_size)
            if not text:
                return "it is full"
            file.write((lead + text).encode())
    except OSError as error:
        return f"{path}: {error.strerror}"
    return None
