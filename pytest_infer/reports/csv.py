"""The CSV report: a row for each case, and a column for each metric. Facts about the run follow."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping

from pytest_infer.reports import changes
from pytest_infer.reports.rows import verdict_of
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
_LAST = ("notes", "message", "run.commit", "run.time", "baseline.commit")
_FIXED = _FIRST + _LAST
_CHANGE_PARTS = ("change", "change_low", "change_high")
# In locales with a decimal comma, a spreadsheet also starts a new cell at each semicolon.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@])')


def render(run: Run) -> str:
    """With earlier runs, their rows come first."""
    rows = [row for each in (*run.earlier, run) for row in _rows(each)]
    numbers = dict.fromkeys(name for row in rows for name in row if name not in _FIXED)
    columns = [*_FIRST, *sorted(numbers, key=lambda name: name.rpartition(".")[2] in _CHANGE_PARTS), *_LAST]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)
    # Without a byte order mark, Excel reads the file in a local code page.
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _rows(run: Run) -> Iterator[Mapping[str, object]]:
    origin = {"run.commit": run.origin.commit, "run.time": run.origin.time}
    for result in (*run.results, *run.missing):
        yield {
            **_changes(result),
            **_values(result),
            **{name: getattr(result, name) for name in ("id", "outcome", "source", "message", *_FACTS)},
            "verdict": verdict_of(result),
            "notes": "; ".join([*result.notes, *filter(None, [result.to_accept])]),
            "baseline.commit": result.baseline_commit,
            **origin,
        }
    about_run = [("unused_limit", limit) for limit in run.idle_limits]
    about_run += [("unjudged", text) for text in run.unjudged]
    about_run += [("incomplete", run.incomplete)] if run.incomplete else []
    yield from (
        {"outcome": kind, "verdict": kind, "message": message, **origin} for kind, message in about_run
    )


def _values(result: Result) -> dict[str, float]:
    """Leaves out emulated timings, which a sum or a chart of the column would mix with real ones."""
    return {
        f"metric.{name}" if name in _FIXED else name: value
        for name, value in result.metrics.items()
        if not result.is_emulator_timing(name)
    }


def _changes(result: Result) -> dict[str, float]:
    checks = filter(None, (changes.main_check(result, metric) for metric in result.metrics))
    return {
        f"{check.metric}.{part}": value
        for check in checks
        for part, value in zip(_CHANGE_PARTS, (check.change, check.low, check.high), strict=True)
        if value is not None
    }


def _as_text(value: object) -> object:
    """Escapes text that a spreadsheet would run as a formula."""
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
