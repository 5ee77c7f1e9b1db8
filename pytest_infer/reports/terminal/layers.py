"""The slowest layers of a profile, and their table in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.reports.pages.rows import Case, cases_of, shortened
from pytest_infer.reports.terminal.footnotes import wrapped
from pytest_infer.reports.terminal.table import Column, tabulated
from pytest_infer.results.layers import Layer, by_type
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import counted, figure, printable

FIGURES = ("ms", "share", "MACs", "GMAC/s")
_SHOWN_CASES = 3
_SHOWN_LAYERS = 5
_MIN_NAME_WIDTH = 12
_MAX_WORD_WIDTH = 18


def render(run: Run, width: int) -> list[str]:
    profiled = [case for case in cases_of(run.results) if case.result.layers]
    lines = [line for case in profiled[:_SHOWN_CASES] for line in ["", *_profile(case, width)]]
    if (more := len(profiled) - _SHOWN_CASES) > 0:
        lines += wrapped(f"The layers of {counted(more, 'more case')} are in a .json report.", width)
    return [*lines, ""] if lines else []


def _profile(case: Case, width: int) -> list[str]:
    layers, total = slowest(case.result.layers)[:_SHOWN_LAYERS], total_ms(case.result)
    numbers = zip(*(figures(layer, total) for layer in layers), strict=True)
    columns = [
        Column("type", [_word(layer.type) for layer in layers], "left"),
        *(Column(header, list(cells)) for header, cells in zip(FIGURES, numbers, strict=True)),
        Column("device", [_word(layer.device or "") for layer in layers], "left"),
    ]
    columns = [column for column in columns if any(column.cells)]
    room = width - sum(max(map(len, [column.header, *column.cells])) + 2 for column in columns)
    names = [shortened(printable(layer.name), max(room, _MIN_NAME_WIDTH)) for layer in layers]
    types = slowest(by_type(case.result.layers))
    totals = [f"{_word(each.name)} {share(each, total):.0%}" for each in types[:_SHOWN_LAYERS]]
    more = f" and {len(types) - len(totals)} more" if len(types) > len(totals) else ""
    return [
        *wrapped(f"{case.label}: {summary(case.result, len(layers))}", width),
        *tabulated(names, columns, width, "layer"),
        *wrapped(f"by type: {', '.join(totals)}{more}", width),
    ]


def _word(text: str) -> str:
    return shortened(printable(text), _MAX_WORD_WIDTH)


def summary(result: Result, shown: int) -> str:
    count = counted(len(result.layers), "layer")
    which = f"the slowest {shown} of {count}" if shown < len(result.layers) else count
    whose = " on this CPU, not on the device" if result.source == "emulated" else ""
    total = total_ms(result)
    return f"{which}, {_ms(total, total)} ms in all{whose}"


def total_ms(result: Result) -> float:
    return sum(layer.ms for layer in result.layers)


def slowest(layers: Sequence[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: -layer.ms)


def share(layer: Layer, whole_ms: float) -> float:
    return layer.ms / whole_ms if whole_ms > 0 else 0


def figures(layer: Layer, whole_ms: float) -> list[str]:
    rate = figure(layer.gmac_per_s) if layer.gmac_per_s else ""
    return [_ms(layer.ms, whole_ms), f"{share(layer, whole_ms):.1%}", _scaled(layer.macs or 0), rate]


def _ms(ms: float, whole_ms: float) -> str:
    """With the same decimals down a column."""
    return f"{ms:.{3 if whole_ms >= 1 else 4}f}" if abs(ms) < 1e6 else figure(ms)


def _scaled(count: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:.0f}" if count else ""
