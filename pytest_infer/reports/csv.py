"""The CSV report: a row for each case, and a column for each metric."""

from __future__ import annotations

import csv
import io
import re

from pytest_infer.reports.terminal import changes
from pytest_infer.reports.terminal.table import verdict_of
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable

_FACTS = (
    "model",
    "backend",
    "device",
    "precision",
    "batch",
    "threads",
    "target",
    "host",
    "worker",
    "attempt",
)
_FIRST = ("id", "outcome", "verdict", "source", *_FACTS)
_LAST = ("notes", "message")
# Where decimals have a comma, a spreadsheet also starts a cell at each semicolon.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@])')


def render(run: Run) -> str:
    results = run.results
    figures, moves = [_figures(result) for result in results], [_changes(result) for result in results]
    names = list(dict.fromkeys(name for each in figures + moves for name in each))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, [*_FIRST, *names, *_LAST]))
    for result, own, moved in zip(results, figures, moves, strict=True):
        facts = [getattr(result, fact) for fact in _FACTS]
        numbers = [own.get(name, moved.get(name)) for name in names]
        row = [result.id, result.outcome, verdict_of(result), result.source, *facts, *numbers]
        writer.writerow(map(_inert, [*row, "; ".join(result.notes), result.message]))
    # Without a byte order mark, Excel reads the file in a local code page.
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _figures(result: Result) -> dict[str, float]:
    """Without an emulated row's timings: a sum or a chart of the column would take them for the device's."""
    return {
        f"metric.{name}" if name in _FIRST + _LAST else name: value
        for name, value in result.metrics.items()
        if not result.is_hosts_own(name)
    }


def _changes(result: Result) -> dict[str, float]:
    checks = filter(None, (changes.deciding(result, metric) for metric in result.metrics))
    return {
        f"{check.metric}.{part}": value
        for check in checks
        for part, value in (("change", check.change), ("change_low", check.low), ("change_high", check.high))
        if value is not None
    }


def _inert(value: object) -> object:
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
