"""What every comparison takes, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_infer.comparison.baseline import Baseline
from pytest_infer.engine.runner import Runner
from pytest_infer.results.measurement import Rescored, Timings
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.tolerances import Tolerances


@dataclass(frozen=True)
class ComparedCase:
    """A candidate and its baseline. A comparison may measure either side again, and only reads `result`."""

    runner: Runner
    result: Result
    baseline: Baseline

    @property
    def entry(self) -> Result | None:
        """The baseline's entry for this case, if there is one that it can be compared with."""
        return match.entry if (match := self.baseline.match()) else None

    @property
    def tolerances(self) -> Tolerances:
        own = replace(Tolerances.of(self.runner.settings), other=self.baseline.tolerances)
        accepted = own.accepting(acceptance.tolerances_in(self.result.accepted))
        return replace(accepted, drift=own) if self.baseline.is_stored else accepted

    def judged(self, judge: Callable[[ComparedCase], Judgement]) -> Judgement:
        """What `judge` finds. A failure never rests on a cached result: that side is run again first."""
        found = judge(self)
        failed = [check for check in found.checks if check.fails]
        found = judge(self) if failed and self.baseline.renew(failed) else found
        if not failed:
            return found
        return replace(found, checks=[self.tolerances.with_reason(check) for check in found.checks])

    def saved_timings(self, label: str) -> Timings | None:
        return entry.timings.get(label) if (entry := self.entry) else None


@dataclass(frozen=True)
class Judgement:
    """The outcome of comparing something with the baseline."""

    checks: Sequence[Check] = ()
    notes: Sequence[str] = ()
    covers_runtime: bool = False
    """True if these checks would have seen a slower runtime."""
    rescored: Mapping[str, Rescored] = field(default_factory=dict)
    supersedes: bool = False
    """As in `Result`."""

    def __add__(self, other: Judgement) -> Judgement:
        return Judgement(
            [*self.checks, *other.checks],
            [*self.notes, *other.notes],
            self.covers_runtime or other.covers_runtime,
            {**self.rescored, **other.rescored},
            self.supersedes or other.supersedes,
        )
