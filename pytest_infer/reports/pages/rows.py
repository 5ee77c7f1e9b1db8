"""Results under the names that reports give them, in the order that a reviewer needs them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_infer.reports.terminal import changes
from pytest_infer.reports.terminal.table import case_names
from pytest_infer.results.schema import Check, Result

_URGENCY = {"regressed": 0, "inconclusive": 1, "improved": 2}


@dataclass(frozen=True)
class Case:
    name: str
    result: Result

    @property
    def failed(self) -> bool:
        return self.result.outcome == "failed"

    @property
    def test(self) -> str:
        return self.unbatched(self.result.id.partition("[")[0])

    def unbatched(self, text: str) -> str:
        """Without the batch size, which a test's id has after a hyphen and a log's run after a space."""
        return re.sub(rf"(^|[- ])b{self.result.batch}\b", "", text)

    @property
    def label(self) -> str:
        """The name, for where no verdict stands beside it to say that the figures were not measured."""
        return sourced(self.name, self.result)


@dataclass(frozen=True)
class Change:
    case: Case
    check: Check

    @property
    def is_score(self) -> bool:
        return self.check.metric in self.case.result.better

    @property
    def amount(self) -> str:
        return changes.amount(self.check, self.case.result)


def sourced(text: str, result: Result) -> str:
    return text if result.source == "measured" else f"{text} ({result.source})"


def cases_of(results: Sequence[Result]) -> list[Case]:
    return failures_first(map(Case, case_names(results), results))


def failures_first(cases: Iterable[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: not case.failed)


def changes_of(cases: Iterable[Case]) -> list[Change]:
    found = [Change(case, check) for case in cases for check in changes.telling(case.result)]
    return sorted(
        (change for change in found if change.case.result.outcome != "rerun"),
        key=_rank,
    )


def _rank(change: Change) -> tuple[int, float]:
    """Regressions lead. Of those that held, the worst paired one does, since stored timings are noisy."""
    check, amount = change.check, change.check.change or 0
    if check.verdict in _URGENCY:
        return _URGENCY[check.verdict], -abs(amount)
    better = change.case.result.better.get(
        check.metric, "higher" if check.metric.endswith("qps") else "lower"
    )
    return len(_URGENCY) + (check.kind != "paired"), amount if better == "higher" else -amount


def by_subject(found: Sequence[Change]) -> dict[str, list[Change]]:
    """Changes that can share an axis."""
    timings = [change for change in found if not change.is_score]
    groups = {
        "Throughput": [change for change in timings if change.check.metric.endswith("qps")],
        "Accuracy": [change for change in found if change.is_score],
        "Latency": [change for change in timings if change.check.metric.endswith("_ms")],
    }
    return {subject: group for subject, group in groups.items() if group}


def shortened(text: str, length: int) -> str:
    """Keeps the end, which is where the names of cases and layers differ."""
    return text if len(text) <= length else "..." + text[3 - length :]
