"""The table of changes from the baseline."""

from __future__ import annotations

from pytest_infer.reports import changes
from pytest_infer.reports.rows import (
    case_names,
)
from pytest_infer.reports.terminal.footnotes import wrapped
from pytest_infer.reports.terminal.table import TextColumn, format_table
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check, Result
from pytest_infer.wording import printable

_HEADERS = {
    "metric": "left",
    "check": "left",
    "change": "right",
    "interval": "right",
    "resolved": "right",
    "verdict": "left",
}


def render(run: Run, width: int) -> list[str]:
    names, rows = [], []
    for name, result in zip(case_names(run.results), run.results, strict=True):
        for position, check in enumerate(changes.shown_checks(result)):
            names.append("" if position else name)
            rows.append(_cells(check, result))
    columns = [
        TextColumn(header, list(cells), align)
        for (header, align), cells in zip(_HEADERS.items(), zip(*rows, strict=True), strict=False)
        if any(cells)
    ]
    legend = (
        wrapped(changes.RESOLVED_LEGEND, width) if any(each.header == "resolved" for each in columns) else []
    )
    return ["", *format_table(names, columns, width), *legend] if rows else []


def _cells(check: Check, result: Result) -> list[str]:
    return [
        printable(check.metric),
        check.kind,
        changes.amount(check, result),
        changes.interval(check),
        changes.resolved(check),
        changes.verdict(check),
    ]
