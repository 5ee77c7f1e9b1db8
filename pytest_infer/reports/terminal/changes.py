"""The table of changes from the baseline."""

from __future__ import annotations

import sys

from pytest_infer.reports import changes
from pytest_infer.reports.rows import case_names
from pytest_infer.reports.terminal.footnotes import wrapped
from pytest_infer.reports.terminal.table import TextColumn, format_table, width_of
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check, Result
from pytest_infer.wording import printable

_HEADERS = {
    "metric": "left",
    "check": "left",
    "change": "right",
    "allowed": "right",
    "interval": "right",
    "resolved": "right",
    "verdict": "left",
}


def render(run: Run, width: int) -> list[str]:
    names, shown = [], []
    for name, result in zip(case_names(run.results), run.results, strict=True):
        for position, check in enumerate(changes.shown_checks(result)):
            names.append("" if position else name)
            shown.append((check, result))
    if not shown:
        return []
    cells = zip(*(_cells(*each) for each in shown), strict=True)
    columns = [
        TextColumn(header, list(own), align)
        for (header, align), own in zip(_HEADERS.items(), cells, strict=True)
        if any(own)
    ]
    if width_of(columns) + max(map(len, names)) <= width:
        lines = format_table(names, columns, width)
    else:
        # A folded name is hard to read beside several rows, so it gets a line of its own.
        head, rule, *body = format_table(columns[0].cells, columns[1:], sys.maxsize, "metric")
        lines = [f"  {head}", f"  {rule}"]
        for name, line in zip(names, body, strict=False):
            lines += [*wrapped(name, width), f"  {line}"]
    return ["", *lines, *(line for text in changes.legend(shown) for line in wrapped(text, width))]


def _cells(check: Check, result: Result) -> list[str]:
    return [
        printable(changes.metric_of(check)),
        check.kind,
        changes.amount(check, result),
        changes.allowed(check, result),
        changes.interval(check, result),
        changes.resolved(check, result),
        changes.verdict(check, result),
    ]
