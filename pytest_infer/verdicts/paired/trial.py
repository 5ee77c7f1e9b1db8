"""Says after each pair of loads whether the verdict is still open."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_infer.measure.paired.pair import Pair
from pytest_infer.measure.paired.stalls import Tail
from pytest_infer.verdicts.paired import typical
from pytest_infer.verdicts.paired.tail import TailTrial
from pytest_infer.verdicts.paired.typical import MAX_LATE_PAIRS, MIN_PAIRS, Finding


class Trial:
    """The paired check of one benchmark:

        while trial.is_open:
            trial.add(pairing.pair(trial.calls_wanted))

    `tolerances` has `qps`, which stands for the typical call, and each metric of `own_tails`.
    """

    typical: Finding

    def __init__(self, tolerances: Mapping[str, float], own_tails: Mapping[str, Tail] = {}) -> None:
        self.tails = {metric: TailTrial(metric, tolerances[metric], own) for metric, own in own_tails.items()}
        self._tolerance = tolerances["qps"]
        self._pairs: list[Pair] = []

    def add(self, pair: Pair) -> None:
        self._pairs.append(pair)
        found = typical.judge(self._pairs, self._tolerance)
        # Pairs that are drawn for the tail do not reopen a verdict, unless they show a slowdown.
        if len(self._pairs) == 1 or found.verdict != "inconclusive" or not self._typical_passed:
            self.typical = found
        for trial in self.tails.values():
            trial.add(pair)

    @property
    def has_pairs(self) -> bool:
        return bool(self._pairs)

    @property
    def is_open(self) -> bool:
        if not self._pairs:
            return True
        count, tails = len(self._pairs), {trial.verdict for trial in self.tails.values()}
        # A slower typical call slows the tail too, and is the better explanation.
        if self.typical.verdict == "regressed" or ("regressed" in tails and not self.is_slower):
            return False
        if self._typical_passed and "inconclusive" not in tails:
            return False
        if self._pairs[-1].out_of_time:
            suspected = self.is_slower or "inconclusive" in tails
            return count < (MAX_LATE_PAIRS if suspected else MIN_PAIRS)
        return True

    @property
    def calls_wanted(self) -> int:
        """The calls a side that the tail asks of the next pair."""
        if self._pairs and self.is_slower:
            return 0
        return max((trial.calls_wanted for trial in self.tails.values()), default=0)

    @property
    def _typical_passed(self) -> bool:
        return self.typical.verdict in ("ok", "improved")

    @property
    def is_slower(self) -> bool:
        return not self._typical_passed and self.typical.interval.ratio > 1 + self._tolerance


class TokenTrial:
    """The paired check of one generation, which judges each of these `tolerances`' series by itself."""

    def __init__(self, tolerances: Mapping[str, float]) -> None:
        self._trials = {name: Trial({"qps": tolerance}) for name, tolerance in tolerances.items()}

    def add(self, pairs: Mapping[str, Pair]) -> None:
        for name, trial in self._trials.items():
            if not trial.has_pairs or trial.typical.verdict != "regressed":
                trial.add(pairs[name])

    @property
    def is_open(self) -> bool:
        """After one regression, only a second that is in sight is worth more pairs."""
        undecided = [trial for trial in self._trials.values() if trial.is_open]
        if any(each.has_pairs and each.typical.verdict == "regressed" for each in self._trials.values()):
            return any(trial.is_slower for trial in undecided)
        return bool(undecided)

    @property
    def findings(self) -> dict[str, Finding]:
        return {name: trial.typical for name, trial in self._trials.items()}
