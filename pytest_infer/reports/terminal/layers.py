"""The table of a profile's slowest layers."""

from __future__ import annotations

from pytest_infer.reports.layers import HEADERS, cells_of, share, slowest, summary, total_ms
from pytest_infer.reports.rows import (
    CaseRow,
    cases_of,
    shortened,
)
from pytest_infer.reports.terminal.footnotes import wrapped
from pytest_infer.reports.terminal.table import TextColumn, format_table
from pytest_infer.results.layers import by_type
from pytest_infer.results.run import Run
from pytest_infer.wording import counted, listed, printable

_SHOWN_CASES = 3
_SHOWN_LAYERS = 5
_MIN_NAME_WIDTH = 12
_MAX_WORD_WIDTH = 18


def render(run: Run, width: int) -> list[str]:
    profiled = [case for case in cases_of(run.results) if case.result.layers]
    lines = [line for case in profiled[:_SHOWN_CASES] for line in ["", *_profile(case, width)]]
    if (more := len(profiled) - _SHOWN_CASES) > 0:
        lines += wrapped(f"The layers of {counted(more, 'more case')} are in a .json report.", width)
    return lines


def _profile(case: CaseRow, width: int) -> list[str]:
    layers, total = slowest(case.result.layers)[:_SHOWN_LAYERS], total_ms(case.result)
    numbers = zip(*(cells_of(layer, total) for layer in layers), strict=True)
    columns = [
        TextColumn("type", [_word(layer.type) for layer in layers], "left"),
        *(TextColumn(header, list(cells)) for header, cells in zip(HEADERS, numbers, strict=True)),
        TextColumn("device", [_word(layer.device or "") for layer in layers], "left"),
    ]
    columns = [column for column in columns if any(column.cells)]
    room = width - sum(max(map(len, [column.header, *column.cells])) + 2 for column in columns)
    names = [shortened(printable(layer.name), max(room, _MIN_NAME_WIDTH)) for layer in layers]
    types = slowest(by_type(case.result.layers))
    totals = [f"{_word(each.name)} {share(each, total):.0%}" for each in types]
    return [
        *wrapped(f"{case.label}: {summary(case.result, len(layers))}", width),
        *format_table(names, columns, width, "layer"),
        *wrapped(f"by type: {listed(totals, _SHOWN_LAYERS)}", width),
    ]


def _word(text: str) -> str:
    return shortened(printable(text), _MAX_WORD_WIDTH)
