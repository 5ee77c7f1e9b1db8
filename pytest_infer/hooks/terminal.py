"""Prints the tables."""

from __future__ import annotations

import re
from typing import Any

from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.run import Run


def write_table(reporter: Any, run: Run) -> None:
    width = reporter.config.get_terminal_writer().fullwidth
    reporter.write_sep("=", "infer")
    for line in table.render(run, width) + changes.render(run, width):
        reporter.write_line(line, red=bool(re.search(r" (BREACHED|REGRESSED|FAILED)$", line)))
    for line in layers.render(run, width) + footnotes.render(run, width):
        reporter.write_line(line)
    for line in footnotes.incomplete(run, width):
        reporter.write_line(line, yellow=True, bold=True)
