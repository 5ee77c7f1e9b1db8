"""Prints the tables."""

from __future__ import annotations

import re
from typing import Any

from pytest_infer.reports.headline import headline
from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.run import Run

_COLOURS = {"bad": "red", "unsure": "yellow", "good": "green"}
_FAILED = re.compile(r" (BREACHED|REGRESSED|UNJUDGED|FAILED|missing)$")
_WEAK = re.compile(r" (inconclusive|unjudged|loose|accepted)$")


def write_table(reporter: Any, run: Run) -> None:
    width = reporter.config.get_terminal_writer().fullwidth
    reporter.write_sep("=", "infer")
    for line in footnotes.notes(run, width):
        reporter.write_line(line)
    for line in table.render(run, width) + changes.render(run, width):
        reporter.write_line(line, red=bool(_FAILED.search(line)), yellow=bool(_WEAK.search(line)))
    for line in layers.render(run, width) + footnotes.render(run, width):
        reporter.write_line(line)
    for line in footnotes.incomplete(run, width):
        reporter.write_line(line, yellow=True, bold=True)
    text, outcome = headline(run)
    for line in footnotes.wrapped(f"infer: {text}", width):
        reporter.write_line(line, bold=True, **{_COLOURS[outcome]: True})
