"""Matches today's results with saved ones, for a baseline and for the `compare` command alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.stored import unjudged


@dataclass(frozen=True)
class Match:
    """What a case is compared with. A case with neither an entry nor a reason is new."""

    entry: Result | None = None
    reason: str | None = None
    """Why the case cannot be compared, although the saved results know it."""

    def without_entry(self, metric: str) -> Check:
        """The check on a metric of a case that has no entry."""
        return (
            unjudged(metric, self.reason)
            if self.reason
            else Check(metric=metric, kind="stored", verdict="new")
        )


def match_of(result: Result, entry: Result) -> Match:
    """Only like is compared with like, so an emulated row never meets a measured one."""
    if result.source == entry.source:
        return Match(entry)
    return Match(reason=f"this row is {result.source}, and the baseline's is {entry.source}")


class Entries:
    """Saved results, indexed by case."""

    def __init__(self, entries: Iterable[Result]) -> None:
        self._all = list(entries)
        self._by_case: defaultdict[object, list[Result]] = defaultdict(list)
        self._logs_by_test: defaultdict[object, list[Result]] = defaultdict(list)
        for entry in self._all:
            self._by_case[_case_of(entry)].append(entry)
            if entry.source in ("imported", "estimated"):
                self._logs_by_test[_test_of(entry)].append(entry)

    def match(self, result: Result) -> Match:
        # A case has several rows under `--dist each`, and one for each source.
        nearest = max(
            self._by_case.get(_case_of(result), []),
            key=lambda row: (
                row.source == result.source,
                row.machine == result.machine,
                row.worker == result.worker,
            ),
            default=None,
        )
        if nearest and nearest.source == result.source:
            return Match(nearest)
        # A test that reads a log keeps its id when the log names another model.
        if logs := self._logs_by_test.get(_test_of(result)):
            several = "the baseline has this test for other models, precisions or batch sizes only"
            return Match(logs[0]) if len(logs) == 1 else Match(reason=several)
        return match_of(result, nearest) if nearest else Match()

    def without_result(self, results: Iterable[Result]) -> list[Result]:
        """The entries that none of these results stands for."""
        results = list(results)
        cases = {_case_of(result) for result in results}
        cases |= {_case_of(entry) for result in results if (entry := self.match(result).entry)}
        return [entry for entry in self._all if _case_of(entry) not in cases]


def unmeasured(result: Result, entry: Result) -> list[Check]:
    """A check for each score and benchmark that only the entry has, so that none drops out in silence."""
    scores = [name for name in entry.gated_scores if name not in result.metrics]
    speeds = [
        each.name(str(each.speed_metric))
        for each in entry.benchmarks()
        if not result.measurement(each.prefix).speed_metric
    ]
    return [
        unjudged(name, f"the baseline has {name}, and this run did not measure it")
        for name in scores + speeds
    ]


def _case_of(result: Result) -> object:
    """The key without the source."""
    return result.key[:-1]


def _test_of(result: Result) -> object:
    return (result.test or result.id, result.target, result.source)
