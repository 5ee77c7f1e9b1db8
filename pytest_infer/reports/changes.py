"""Chooses which changes from the baseline a report shows, and how it orders and writes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_infer.reports.rows import CaseRow
from pytest_infer.results.metrics import built_in, split_label
from pytest_infer.results.schema import FAILING, Check, Result
from pytest_infer.verdicts import resources, strength, tolerances
from pytest_infer.wording import figure, percent, signed

_LEGEND = {
    "paired": "paired: both sides were timed in turns, which shows small changes",
    "stored": "stored: against the saved value; a timing varies with the machine, so it is allowed more",
    strength.LOOSE: "loose: no paired check stands beside it",
    strength.UNCHANGED: "unchanged: the model and its runtime are the baseline's, so any change is noise",
    strength.ACCEPTED: "accepted: a commit of this change allows it",
    "resolved": "resolved: the smallest change, or the rarest stall, that would have shown",
}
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
        return self.check.metric in self.case.result.scores

    @property
    def unit(self) -> str | None:
        """The unit of a built-in timing, and None for a score."""
        info = None if self.is_score else built_in(self.check.metric)
        return info.unit if info else None

    @property
    def higher_is_better(self) -> bool:
        if self.is_score:
            return self.case.result.scores[self.check.metric].better == "higher"
        info = built_in(self.check.metric)
        return info is not None and info.better == "higher"

    @property
    def amount(self) -> str:
        return amount(self.check, self.case.result)

    @property
    def verdict(self) -> str:
        return verdict(self.check, self.case.result)


def changes_of(cases: Iterable[CaseRow]) -> list[Change]:
    found = [Change(case, check) for case in cases for check in shown_checks(case.result)]
    return sorted(
        (change for change in found if change.case.result.outcome != "rerun"),
        key=_rank,
    )


def _rank(change: Change) -> tuple[int, float]:
    """Regressions come first. Among passing checks, paired ones lead, since stored timings are noisy."""
    check, amount = change.check, change.check.change or 0
    if check.unchanged:
        return len(_URGENCY) + 2, -abs(amount)
    if check.verdict in _URGENCY:
        return _URGENCY[check.verdict], -abs(amount)
    return len(_URGENCY) + (check.kind != "paired"), amount if change.higher_is_better else -amount


def by_subject(found: Sequence[Change]) -> dict[str, list[Change]]:
    """Groups the changes that can share a chart's axis."""
    groups = {
        "Throughput": [change for change in found if change.unit == "samples/s"],
        "Accuracy": [change for change in found if change.is_score],
        "Latency": [change for change in found if change.unit == "ms"],
        "Memory or size": [
            c for c in found if c.unit == "MB" and split_label(c.check.metric)[1] != resources.GROWTH
        ],
    }
    return {subject: group for subject, group in groups.items() if group}


def main_check(result: Result, metric: str) -> Check | None:
    """The check whose change is shown beside a metric: a failing one, or else the paired one."""
    # The class that changed most need not be the one whose value the metric has.
    checks = [
        each
        for each in result.checks
        if each.metric == metric and each.change is not None and not each.groups
    ]
    return min(checks, key=lambda each: (each.verdict not in FAILING, each.kind != "paired"), default=None)


def shown_checks(result: Result) -> list[Check]:
    return [check for check in result.checks if is_shown(check, result)]


def is_shown(check: Check, result: Result) -> bool:
    """True if the check's change is worth showing.

    A passing check is hidden if its score prints the same as the baseline's, if it is of classes or slices,
    of the mean latency or of a resource that hardly moved, or if another check has the same change's number.
    """
    if check.change is None or is_echo(check, result):
        return False
    # If this one is not settled, a remark gives its value with the reason.
    if check.kind == "stored" and check.verdict not in FAILING and _paired_twin(check, result):
        return False
    if check.verdict != "ok":
        return True
    if result.kind_of(check.metric) == "resource" and check.metric not in result.scores:
        return resources.moved(check)
    if check.metric in result.scores:
        if check.groups:
            return check.metric in result.accepted
        if check.value is None or check.baseline is None:
            return check.change != 0
        return figure(check.value) != figure(check.baseline)
    plain = split_label(check.metric)[1]
    return plain != "mean_ms" and not (check.unchanged and plain == "p99_ms")


def is_echo(check: Check, result: Result) -> bool:
    """True for a timing's check that only repeats, with another number, a slowdown that another has found."""
    if (
        check.kind == "limit"
        or check.verdict in (*FAILING, "unjudged")
        or result.kind_of(check.metric) != "timing"
    ):
        return False
    prefix, plain = split_label(check.metric)
    # A slower typical call slows the tail too.
    causes = {check.metric, *([prefix + "qps"] if plain in ("p99_ms", "mean_ms") else [])}
    return any(
        other.verdict == "regressed" or (other.metric in result.accepted and other.metric != check.metric)
        for other in result.checks
        if other.metric in causes
    )


def _paired_twin(check: Check, result: Result) -> bool:
    return any(other.pairs and other.metric == check.metric for other in result.checks)


def amount(check: Check, result: Result) -> str:
    return _in_its_unit(check.change or 0, check, result)


def metric_of(check: Check) -> str:
    """The metric, with the class or slice that the check's values are of."""
    return (
        f"{check.metric}: {check.groups[0]['title']}"
        if check.groups and check.verdict == "ok"
        else check.metric
    )


def sides(check: Check) -> tuple[str, str]:
    """The baseline's value and the candidate's. For a paired timing, they are times from the same pairs."""
    if check.baseline_ms and check.value_ms:
        return f"{figure(check.baseline_ms)} ms", f"{figure(check.value_ms)} ms"
    before, after = ("" if each is None else figure(each) for each in (check.baseline, check.value))
    return before, after


def allowed_change(check: Check, result: Result) -> float | None:
    """The worst change that passes, with the sign and in the unit of the check's own change."""
    if check.tolerance is None or check.tolerance < 0:
        return None
    if check.metric in result.scores:
        return -check.tolerance if result.scores[check.metric].better == "higher" else check.tolerance
    return tolerances.allowed_change(check.metric, check.tolerance)


def allowed(check: Check, result: Result) -> str:
    most = allowed_change(check, result)
    if most is None and check.metric == "model_mb":
        return "any"
    if check.metric == "model_mb" and most and most > 1 and check.baseline:
        return f"{signed(most * check.baseline)} MB"
    return "" if most is None else _in_its_unit(most, check, result)


def _in_its_unit(change: float, check: Check, result: Result) -> str:
    if check.metric in result.scores:
        return signed(change)
    return f"{signed(change)} MB" if split_label(check.metric)[1] == resources.GROWTH else percent(change)


def interval(check: Check, result: Result, between: str = "..") -> str:
    if check.low is None or check.high is None:
        return ""
    if check.metric in result.scores:
        return f"{check.low:+.2g}{between}{check.high:+.2g}"
    low = percent(check.low)
    return (low.removesuffix("%") if between == ".." else low) + between + percent(check.high)


def resolved(check: Check, result: Result) -> str:
    """How finely a paired check saw: half its interval, or the rarest stall that it would have met."""
    if check.low is not None and check.high is not None:
        if check.metric in result.scores:
            # A fraction's interval may be cut short at one end.
            return f"±{max(check.high - (check.change or 0), (check.change or 0) - check.low):.2g}"
        return "±" + percent((check.high - check.low) / 2).lstrip("+")
    if check.calls and check.verdict not in FAILING:
        return f"1 in {max(1, check.calls // _CALLS_FOR_ONE_STALL)}"
    return ""


def verdict(check: Check, result: Result) -> str:
    return check.verdict.upper() if check.verdict in FAILING else strength.of_check(check, result)


def legend(shown: Iterable[tuple[Check, Result]]) -> list[str]:
    """The meaning of each word that these checks put in a table."""
    words = set()
    for check, result in shown:
        words |= {verdict(check, result), "resolved" if resolved(check, result) else ""}
        words |= {check.kind} if result.kind_of(check.metric) == "timing" and not check.unchanged else set()
    return [text for word, text in _LEGEND.items() if word in words]
