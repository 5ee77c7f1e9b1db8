"""The table of changes from the baseline."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.reports.table import Column, case_names, printable, tabulated
from pytest_infer.results import FAILING, Check, Result

_HEADERS = {"metric": "left", "check": "left", "change": "right", "interval": "right", "verdict": "left"}


def render(results: Sequence[Result], width: int) -> list[str]:
    names, rows = [], []
    for name, result in zip(case_names(results), results, strict=True):
        for position, check in enumerate(filter(lambda check: _tells(check, result), result.checks)):
            names.append("" if position else name)
            rows.append(_cells(check, result))
    columns = [
        Column(header, list(cells), align)
        for (header, align), cells in zip(_HEADERS.items(), zip(*rows, strict=True), strict=False)
        if any(cells)
    ]
    return ["", *tabulated(names, columns, width)] if rows else []


def _tells(check: Check, result: Result) -> bool:
    """Of what passed, leaves out equal scores, the mean, and a stored check beside a paired one."""
    if check.change is None or check.verdict != "ok":
        return check.change is not None
    if check.metric in result.better:
        return check.change != 0
    paired = any(other.pairs and other.metric == check.metric for other in result.checks)
    return not check.metric.endswith("mean_ms") and (check.kind == "paired" or not paired)


def _cells(check: Check, result: Result) -> list[str]:
    change = f"{check.change:+.4g}" if check.metric in result.better else _percent(check.change or 0) + "%"
    interval = (
        "" if check.low is None or check.high is None else f"{_percent(check.low)}..{_percent(check.high)}%"
    )
    verdict = check.verdict.upper() if check.verdict in FAILING else check.verdict
    return [printable(check.metric), check.kind, change, interval, verdict]


def _percent(share: float) -> str:
    return f"{share * 100:+.{1 if abs(share) < 0.1 else 0}f}"
