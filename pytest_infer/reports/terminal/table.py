"""The terminal table: a row for each case, in plain text that needs no colour."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate

from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.run import Run
from pytest_infer.results.schema import FAILING, UNSETTLED, Check, Result
from pytest_infer.verdicts.percentiles import calls_needed
from pytest_infer.wording import figure, printable

_GAP = 2
_MIN_CASE_WIDTH = 24
_SAMPLED_ROWS = 20
_TIMINGS = re.compile(r"(\w+_)?(qps|mean_ms|p99_ms|compute_ms|speedup)")
LEGEND = {
    "!": "failed its check",
    "?": "check not settled",
    "~": "too few calls for this percentile",
    "*": "this CPU's timing, not the device's",
}

_Row = tuple[str, Result]


@dataclass
class Column:
    header: str
    cells: list[str]
    align: str = "right"


def case_names(results: Sequence[Result]) -> list[str]:
    """Each test's id, without its file where that leaves no doubt."""
    short = [result.id.partition("::")[2] or result.id for result in results]
    unique = len(set(short)) == len({result.id for result in results})
    return [
        printable(name if unique else result.id)
        + (f" {result.worker}" if result.worker else "")
        + (f" #{result.attempt}" if result.attempt else "")
        for name, result in zip(short, results, strict=True)
    ]


def verdict_of(result: Result) -> str:
    """A row that was not measured never reads as a plain pass."""
    if result.source == "measured":
        return _verdict(result)
    return result.source if result.outcome == "passed" else f"{result.source}, {_verdict(result)}"


def _verdict(result: Result) -> str:
    verdicts = {check.verdict for check in result.checks}
    if result.outcome == "failed":
        return next((verdict.upper() for verdict in FAILING if verdict in verdicts), "FAILED")
    if result.outcome != "passed":
        return result.outcome
    return next((verdict for verdict in (*UNSETTLED, "improved", "new") if verdict in verdicts), "ok")


def render(run: Run, width: int) -> list[str]:
    """Tests share a table while their columns fit the width, and start another where they do not."""
    sections: list[list[_Row]] = []
    rows = zip(case_names(run.results), run.results, strict=True)
    for _, cases in groupby(rows, lambda row: row[1].id.partition("[")[0]):
        test = list(cases)
        if sections and _fit_together(sections[-1], test, width):
            sections[-1] += test
        else:
            sections.append(test)
    lines: list[str] = []
    marks: set[str] = set()
    for section in sections:
        names, columns = [name for name, _ in section], _columns(section)
        marks.update(mark for column in columns for cell in column.cells for mark in cell[-2:])
        # Folding the names reads better than a second table.
        fits = _width(columns) + _MIN_CASE_WIDTH <= width
        for group in [columns] if fits else _split(columns, width - _case_width(section, width)):
            lines += ["", *tabulated(names, group, width)]
    legend = [f"{mark} {meaning}" for mark, meaning in LEGEND.items() if mark in marks]
    joined = "   ".join(legend)
    return lines[1:] + ([joined] if 0 < len(joined) <= width else legend)


def _fit_together(first: list[_Row], second: list[_Row], width: int) -> bool:
    # Its first and last rows stand for the section, which keeps thousands of tests linear.
    rows = first[:_SAMPLED_ROWS] + first[-_SAMPLED_ROWS:] + second
    headers = [[column.header for column in _columns(each)] for each in (rows[: -len(second)], second)]
    return headers[0] == headers[1] or _case_width(rows, width) + _width(_columns(rows)) <= width


def _case_width(rows: list[_Row], width: int) -> int:
    return min(max(len(name) for name, _ in rows), max(_MIN_CASE_WIDTH, width * 2 // 5))


def _width(columns: list[Column]) -> int:
    return sum(max(map(len, [column.header, *column.cells])) + _GAP for column in columns)


def _columns(rows: list[_Row]) -> list[Column]:
    results = [result for _, result in rows]
    columns = [_metric_column(results, metric) for metric in shown_metrics(results)]
    places = {"host": [row.host for row in results], "device": [row.device for row in results]}
    for header, values in places.items():
        if len(set(values) - {None}) > 1:
            columns.append(Column(header, [printable(value or "") for value in values], "left"))
    return [*columns, Column("verdict", [verdict_of(result) for result in results], "left")]


def _split(columns: list[Column], room: int) -> list[list[Column]]:
    """Columns that do not fit go on below. The verdict stays in the first table."""
    *others, verdict = columns
    groups = [[verdict]]
    for column in others:
        if _width([*groups[-1], column]) > room:
            groups.append([])
        groups[-1].append(column)
    return [[*groups[0][1:], verdict], *groups[1:]]


def tabulated(names: list[str], columns: list[Column], width: int, header: str = "case") -> list[str]:
    room = max(_MIN_CASE_WIDTH, width - _width(columns))
    rows = [
        [_folded(name, room), *cells]
        for name, *cells in zip(names, *(column.cells for column in columns), strict=True)
        if any(cells)
    ]
    # The header goes in as a row, since tabulate pads a real one, and 80 columns have no room for that.
    text = tabulate(
        [[header, *(column.header for column in columns)], *rows],
        colalign=["left", *(column.align for column in columns)],
        disable_numparse=True,
    )
    rule, head, *body, _ = (line.rstrip() for line in text.splitlines())
    return [head, rule, *body]


def _folded(name: str, room: int) -> str:
    lines = []
    while len(name) > room:
        cut = name.rfind("[", 2, room + 1)
        cut = cut if cut > 0 else room
        lines.append(name[:cut])
        name = name[cut:]
    return "\n".join([*lines, name])


def shown_metrics(results: Sequence[Result]) -> list[str]:
    """Accuracy, then speed, then other scores and whatever has a limit."""
    scores = {name: None for result in results for name in result.better}
    timings = {name: None for result in results for name in _shown_timings(result)}
    limited = {check.metric: None for result in results for check in result.checks if _worth_a_column(check)}
    leading = [name for name in ("top1", "top5") if name in scores] or list(scores)[:1]
    return list(dict.fromkeys([*leading, *timings, *scores, *limited]))


def _worth_a_column(check: Check) -> bool:
    """Full coverage is the usual case, and 80 columns have no room for it."""
    return bool(check.bound) and (check.metric, check.value, check.verdict) != ("coverage", 1, "ok")


def _shown_timings(result: Result) -> list[str]:
    usual = [name for name in result.metrics if _TIMINGS.fullmatch(name)]
    if any(name.endswith("_ms") for name in usual):
        return usual
    # Some tools' logs have neither a mean nor p99.
    return usual + [name for name in result.metrics if percentile_of(name)]


def _metric_column(results: Sequence[Result], metric: str) -> Column:
    return Column(printable(metric), ["".join(marked(result, metric)) for result in results])


def marked(result: Result, metric: str) -> tuple[str, str]:
    """A metric's figure, and its marks from the legend."""
    verdicts = {check.verdict for check in result.checks if check.metric == metric}
    mark = "!" if verdicts.intersection(FAILING) else "?" if verdicts.intersection(UNSETTLED) else ""
    if metric not in result.metrics:
        return "none" if mark else "", mark
    if result.is_hosts_own(metric):
        mark = "*"
    elif parts := percentile_of(metric):
        calls = result.metrics.get(parts[0] + "calls")
        mark = "~" + mark if calls is not None and calls < calls_needed(parts[1]) else mark
    return figure(result.metrics[metric]), mark
