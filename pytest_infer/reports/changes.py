"""Chooses which changes from the baseline a report shows, and how it orders and writes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_infer.reports.rows import CaseRow
from pytest_infer.results.metrics import built_in, split_label
from pytest_infer.results.schema import FAILING, Check, Result
from pytest_infer.verdicts import resources
from pytest_infer.wording import figure

RESOLVED_LEGEND = "resolved: the smallest change, or the rarest stall, that would have shown"
# A stall that is expected three times is met in 19 runs of 20.
_CALLS_FOR_ONE_STALL = 3
_URGENCY = {"regressed": 0, "inconclusive": 1, "improved": 2}


@dataclass(frozen=True)
class Change:
    """A check that compared one metric of one case with the baseline."""

    case: CaseRow
    check: Check

    @property
    def is_score(self) -> bool:
        return self.check.metric in self.case.result.better

    @property
    def unit(self) -> str | None:
        """The unit of a built-in timing, and None for a score."""
        info = None if self.is_score else built_in(self.check.metric)
        return info.unit if info else None

    @property
    def higher_is_better(self) -> bool:
        if self.is_score:
            return self.case.result.better[self.check.metric] == "higher"
        info = built_in(self.check.metric)
        return info is not None and info.better == "higher"

    @property
    def amount(self) -> str:
        return amount(self.check, self.case.result)


def changes_of(cases: Iterable[CaseRow]) -> list[Change]:
    found = [Change(case, check) for case in cases for check in shown_checks(case.result)]
    return sorted(
        (change for change in found if change.case.result.outcome != "rerun"),
        key=_rank,
    )


def _rank(change: Change) -> tuple[int, float]:
    """Regressions come first. Among passing checks, paired ones lead, since stored timings are noisy."""
    check, amount = change.check, change.check.change or 0
    if check.verdict in _URGENCY:
        return _URGENCY[check.verdict], -abs(amount)
    return len(_URGENCY) + (check.kind != "paired"), amount if change.higher_is_better else -amount


def by_subject(found: Sequence[Change]) -> dict[str, list[Change]]:
    """Groups the changes that can share a chart's axis."""
    groups = {
        "Throughput": [change for change in found if change.unit == "samples/s"],
        "Accuracy": [change for change in found if change.is_score],
        "Latency": [change for change in found if change.unit == "ms"],
        "Memory": [c for c in found if c.unit == "MB" and split_label(c.check.metric)[1] != resources.GROWTH],
    }
    return {subject: group for subject, group in groups.items() if group}


def main_check(result: Result, metric: str) -> Check | None:
    """The check whose change is shown beside a metric: a failing one, or else the paired one."""
    checks = [check for check in result.checks if check.metric == metric and check.change is not None]
    return min(checks, key=lambda each: (each.verdict not in FAILING, each.kind != "paired"), default=None)


def shown_checks(result: Result) -> list[Check]:
    return [check for check in result.checks if is_shown(check, result)]


def is_shown(check: Check, result: Result) -> bool:
    """True if the check's change is worth showing.

    A passing check is hidden if its score prints the same as the baseline's, if it is of the mean latency,
    if it is of a resource that hardly moved, or if it is a stored check of a metric with a paired one.
    """
    if check.change is None or check.verdict != "ok":
        return check.change is not None
    if result.kind_of(check.metric) == "resource" and check.metric not in result.better:
        return resources.moved(check)
    if check.metric in result.better:
        if check.value is None or check.baseline is None:
            return check.change != 0
        return figure(check.value) != figure(check.baseline)
    paired = any(other.pairs and other.metric == check.metric for other in result.checks)
    return split_label(check.metric)[1] != "mean_ms" and (check.kind == "paired" or not paired)


def amount(check: Check, result: Result) -> str:
    change = check.change or 0
    if split_label(check.metric)[1] == resources.GROWTH:
        return f"{change:+.4g} MB"
    return f"{change:+.4g}" if check.metric in result.better else _percent(change) + "%"


def interval(check: Check, between: str = "..") -> str:
    if check.low is None or check.high is None:
        return ""
    return f"{_percent(check.low)}{between}{_percent(check.high)}%"


def resolved(check: Check) -> str:
    """How finely a paired check saw: half its interval, or the rarest stall that it would have met."""
    if check.low is not None and check.high is not None:
        return f"±{_percent((check.high - check.low) / 2).lstrip('+')}%"
    if check.calls and check.verdict not in FAILING:
        return f"1 in {max(1, check.calls // _CALLS_FOR_ONE_STALL)}"
    return ""


def verdict(check: Check) -> str:
    return check.verdict.upper() if check.verdict in FAILING else check.verdict


def _percent(share: float) -> str:
    return f"{share * 100:+.{1 if abs(share) < 0.1 else 0}f}"
