"""The table of changes from the baseline."""

from __future__ import annotations

from pytest_infer.reports.terminal.table import Column, case_names, tabulated
from pytest_infer.results.run import Run
from pytest_infer.results.schema import FAILING, Check, Result
from pytest_infer.wording import figure, printable

_HEADERS = {"metric": "left", "check": "left", "change": "right", "interval": "right", "verdict": "left"}


def render(run: Run, width: int) -> list[str]:
    names, rows = [], []
    for name, result in zip(case_names(run.results), run.results, strict=True):
        for position, check in enumerate(telling(result)):
            names.append("" if position else name)
            rows.append(_cells(check, result))
    columns = [
        Column(header, list(cells), align)
        for (header, align), cells in zip(_HEADERS.items(), zip(*rows, strict=True), strict=False)
        if any(cells)
    ]
    return ["", *tabulated(names, columns, width)] if rows else []


def deciding(result: Result, metric: str) -> Check | None:
    """The one change to show for a metric: a failing check's, or else the paired one's."""
    checks = [check for check in result.checks if check.metric == metric and check.change is not None]
    return min(checks, key=lambda each: (each.verdict not in FAILING, each.kind != "paired"), default=None)


def telling(result: Result) -> list[Check]:
    return [check for check in result.checks if tells(check, result)]


def tells(check: Check, result: Result) -> bool:
    """Of what passed, leaves out scores that look equal, the mean, and a stored check beside a paired one."""
    if check.change is None or check.verdict != "ok":
        return check.change is not None
    if check.metric in result.better:
        if check.value is None or check.baseline is None:
            return check.change != 0
        return figure(check.value) != figure(check.baseline)
    paired = any(other.pairs and other.metric == check.metric for other in result.checks)
    return not check.metric.endswith("mean_ms") and (check.kind == "paired" or not paired)


def _cells(check: Check, result: Result) -> list[str]:
    return [printable(check.metric), check.kind, amount(check, result), interval(check), verdict(check)]


def amount(check: Check, result: Result) -> str:
    change = check.change or 0
    return f"{change:+.4g}" if check.metric in result.better else _percent(change) + "%"


def interval(check: Check, between: str = "..") -> str:
    if check.low is None or check.high is None:
        return ""
    return f"{_percent(check.low)}{between}{_percent(check.high)}%"


def verdict(check: Check) -> str:
    return check.verdict.upper() if check.verdict in FAILING else check.verdict


def _percent(share: float) -> str:
    return f"{share * 100:+.{1 if abs(share) < 0.1 else 0}f}"
