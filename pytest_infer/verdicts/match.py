"""Matches the candidate's results with saved ones, for a baseline and for the `compare` command alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_infer.results import migrate
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.stored import emulated, new, unjudged


@dataclass(frozen=True)
class Match:
    """What a case is compared with. A case with neither an entry nor a reason is new."""

    entry: Result | None = None
    reason: str | None = None
    """Why the case cannot be compared, although the saved results know it."""
    is_excused: bool = False
    """True if the reason is emulation, which the user asked for."""

    def without_entry(self, metric: str) -> Check:
        """The check on a metric of a case that has no entry."""
        if self.reason is None:
            return new(metric)
        return emulated(metric, self.reason) if self.is_excused else unjudged(metric, self.reason)


def match_of(result: Result, entry: Result) -> Match:
    """Matches a result with an entry, if like can be compared with like: emulated never meets measured."""
    if result.source != entry.source:
        return Match(
            reason=f"this row is {result.source}, and the baseline's is {entry.source}",
            is_excused=result.source == "emulated",
        )
    if entry.outcome == "failed" and not (entry.gated_scores or entry.benchmarks):
        return Match(
            reason="this case failed in the report that is the baseline, before it measured anything"
        )
    return Match(migrate.in_terms_of(entry, result.machine))


class Entries:
    """Saved results, indexed by case."""

    def __init__(self, entries: Iterable[Result]) -> None:
        self._all = list(entries)
        self._by_test: defaultdict[object, list[Result]] = defaultdict(list)
        for entry in self._all:
            self._by_test[entry.test or entry.id, entry.target].append(entry)

    def of_test(self, test: str, target: str | None) -> list[Result]:
        """The entries of one test id, which has several if its model was renamed or its source differs."""
        return self._by_test.get((test, target), [])

    def match(self, result: Result) -> Match:
        found = self.of_test(result.renamed_from or result.test or result.id, result.target)
        alike = [entry for entry in found if entry.source == result.source]
        # A case has several rows under `--dist each`.
        if own := [entry for entry in alike if _axes(entry) == _axes(result)]:
            return match_of(
                result, max(own, key=lambda row: (row.machine == result.machine, row.worker == result.worker))
            )
        if alike and result.source in ("imported", "estimated") and not result.renamed_from:
            # A test that reads a log keeps its id when the log names another model, precision or batch size.
            several = "the baseline has this test for other models, precisions or batch sizes only"
            return match_of(result, alike[0]) if len(alike) == 1 else Match(reason=several)
        if other_source := [entry for entry in found if _axes(entry) == _axes(result)]:
            return match_of(result, other_source[0])
        # What is left is a renamed model, or a case that stands in for one of another batch size.
        near = [e for e in alike if (e.backend, e.precision) == (result.backend, result.precision)]
        near = [entry for entry in near if result.renamed_from or entry.batch == result.batch]
        near = [entry for entry in near if entry.model == result.model] or near
        return match_of(result, near[0]) if len(near) == 1 else Match()

    def without_result(self, results: Iterable[Result]) -> list[Result]:
        """The entries that none of these results stands for."""
        results = list(results)
        cases = {_case_of(result) for result in results}
        cases |= {_case_of(entry) for result in results if (entry := self.match(result).entry)}
        return [entry for entry in self._all if _case_of(entry) not in cases]


def unmeasured(result: Result, entry: Result) -> list[Check]:
    """A check for each score and benchmark that only the entry has, so that none drops out in silence."""
    scores = [
        name
        for name in entry.gated_scores
        if name not in result.gated_scores
        and not (entry.is_emulator_timing(name) or _is_retired(name, result, entry))
    ]
    # Classes go with their score. Slices can be dropped by themselves, by taking out `by=`.
    scores += [name for name, each in entry.scores.items() if each.slices and name not in result.scores]
    timed = {each.label: each.speed_metric for each in result.benchmarks}
    speeds = [
        each.name(str(each.speed_metric))
        for each in (() if entry.source == "emulated" else entry.benchmarks)
        if timed.get(each.label) not in each.metrics
    ]
    return [
        unjudged(
            name,
            f"the baseline has {name}, and this run did not "
            f"{'gate' if name in result.metrics else 'measure'} it",
        )
        for name in scores + speeds
    ]


def _is_retired(name: str, result: Result, entry: Result) -> bool:
    """True for a score of `agreement()` that an earlier method gave, and the present one does not."""
    old = entry.measurements.holder_of(name)
    return (
        old is not None
        and old.operation == "agreement"
        and any(
            (each.operation, each.label) == (old.operation, old.label) and each.method != old.method
            for each in result.measurements
        )
    )


def _case_of(result: Result) -> object:
    """The key without the source."""
    return result.key[:-1]


def _axes(result: Result) -> object:
    return (result.model, result.backend, result.precision, result.batch)
