"""The CSV report: a row for each case, and a column for each metric. Facts about the run follow."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import replace

from pytest_infer.reports import changes
from pytest_infer.reports.remarks import HOW_TO_DROP
from pytest_infer.reports.rows import (
    verdict_of,
)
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
# In locales with a decimal comma, a spreadsheet also starts a new cell at each semicolon.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@])')


def render(run: Run) -> str:
    advised = [replace(entry, notes=[HOW_TO_DROP]) for entry in run.missing[:1]]
    results = [*run.results, *advised, *run.missing[1:]]
    values, differences = [_values(result) for result in results], [_changes(result) for result in results]
    names = list(dict.fromkeys(name for each in values + differences for name in each))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, [*_FIRST, *names, *_LAST]))
    for result, own, changed in zip(results, values, differences, strict=True):
        facts = [getattr(result, fact) for fact in _FACTS]
        numbers = [own.get(name, changed.get(name)) for name in names]
        row = [result.id, result.outcome, verdict_of(result), result.source, *facts, *numbers]
        writer.writerow(map(_as_text, [*row, "; ".join(result.notes), result.message]))
    about_run = [("unused_limit", limit) for limit in run.unused_limits]
    about_run += [("incomplete", run.incomplete)] if run.incomplete else []
    for kind, message in about_run:
        cells = {"outcome": kind, "verdict": kind, "message": message}
        writer.writerow(_as_text(cells.get(column)) for column in (*_FIRST, *names, *_LAST))
    # Without a byte order mark, Excel reads the file in a local code page.
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _values(result: Result) -> dict[str, float]:
    """Leaves out emulated timings, which a sum or a chart of the column would mix with real ones."""
    return {
        f"metric.{name}" if name in _FIRST + _LAST else name: value
        for name, value in result.metrics.items()
        if not result.is_emulator_timing(name)
    }


def _changes(result: Result) -> dict[str, float]:
    checks = filter(None, (changes.main_check(result, metric) for metric in result.metrics))
    return {
        f"{check.metric}.{part}": value
        for check in checks
        for part, value in (("change", check.change), ("change_low", check.low), ("change_high", check.high))
        if value is not None
    }


def _as_text(value: object) -> object:
    """Escapes text that a spreadsheet would run as a formula."""
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
