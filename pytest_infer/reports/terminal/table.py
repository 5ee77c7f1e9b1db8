"""The terminal table: a row for each case, in plain text that needs no colour."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate

from pytest_infer.reports.columns import LEGEND, shown_metrics, value_and_marks
from pytest_infer.reports.rows import (
    case_names,
    table_rows,
    verdict_of,
)
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable

_GAP = 2
_MIN_CASE_WIDTH = 24
_SAMPLED_ROWS = 20

_Row = tuple[str, Result]


@dataclass
class TextColumn:
    """One column of a table in the terminal, with a cell for each row."""

    header: str
    cells: list[str]
    align: str = "right"


def render(run: Run, width: int) -> list[str]:
    """The lines to print. Tests share a table while their columns fit the width."""
    sections: list[list[_Row]] = []
    results = table_rows(run)
    rows = zip(case_names(results), results, strict=True)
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
        # Long names are wrapped before columns are split, since one table is easier to read than two.
        fits = width_of(columns) + _MIN_CASE_WIDTH <= width
        for group in [columns] if fits else _split(columns, width - _case_width(section, width)):
            lines += ["", *format_table(names, group, width)]
    legend = [f"{mark} {meaning}" for mark, meaning in LEGEND.items() if mark in marks]
    joined = "   ".join(legend)
    return lines[1:] + ([joined] if 0 < len(joined) <= width else legend)


def _fit_together(first: list[_Row], second: list[_Row], width: int) -> bool:
    # Checking only the section's first and last rows keeps the time linear with thousands of tests.
    rows = first[:_SAMPLED_ROWS] + first[-_SAMPLED_ROWS:] + second
    headers = [[column.header for column in _columns(each)] for each in (rows[: -len(second)], second)]
    return headers[0] == headers[1] or _case_width(rows, width) + width_of(_columns(rows)) <= width


def _case_width(rows: list[_Row], width: int) -> int:
    return min(max(len(name) for name, _ in rows), max(_MIN_CASE_WIDTH, width * 2 // 5))


def width_of(columns: list[TextColumn]) -> int:
    return sum(max(map(len, [column.header, *column.cells])) + _GAP for column in columns)


def _columns(rows: list[_Row]) -> list[TextColumn]:
    results = [result for _, result in rows]
    columns = [_metric_column(results, metric) for metric in shown_metrics(results)]
    places = {"host": [row.host for row in results], "device": [row.device for row in results]}
    for header, values in places.items():
        if len(set(values) - {None}) > 1:
            columns.append(TextColumn(header, [printable(value or "") for value in values], "left"))
    return [*columns, TextColumn("verdict", [verdict_of(result) for result in results], "left")]


def _split(columns: list[TextColumn], room: int) -> list[list[TextColumn]]:
    """Moves the columns that do not fit into further tables. The verdict stays in the first table."""
    *others, verdict = columns
    groups = [[verdict]]
    for column in others:
        if width_of([*groups[-1], column]) > room:
            groups.append([])
        groups[-1].append(column)
    return [[*groups[0][1:], verdict], *groups[1:]]


def format_table(names: list[str], columns: list[TextColumn], width: int, header: str = "case") -> list[str]:
    room = max(_MIN_CASE_WIDTH, width - width_of(columns))
    rows = [
        [_folded(name, room), *cells]
        for name, *cells in zip(names, *(column.cells for column in columns), strict=True)
        if any(cells)
    ]
    # The header is passed as a row, since tabulate pads a real header, which wastes width.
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
        # An id is easiest to read if it breaks before its axes, or else between two of them.
        cut = next((at for mark in "[-" if (at := name.rfind(mark, 2, room + 1)) > 0), room)
        lines.append(name[:cut])
        name = name[cut:]
    return "\n".join([*lines, name])


def _metric_column(results: Sequence[Result], metric: str) -> TextColumn:
    return TextColumn(printable(metric), ["".join(value_and_marks(result, metric)) for result in results])
