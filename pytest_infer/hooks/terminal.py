"""Prints the tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.schema import Result


def write_table(reporter: Any, results: Sequence[Result], idle_limits: Sequence[str]) -> None:
    width = reporter.config.get_terminal_writer().fullwidth
    reporter.write_sep("=", "infer")
    for line in table.render(results, width) + changes.render(results, width):
        reporter.write_line(line, red=bool(re.search(r" (BREACHED|REGRESSED|FAILED)$", line)))
    for line in layers.render(results, width) + footnotes.render(results, idle_limits, width):
        reporter.write_line(line)
