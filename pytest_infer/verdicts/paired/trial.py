"""Says after each pair of loads whether the verdict is still open."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.measure.paired.stalls import TAIL_METRICS, Tail
from pytest_infer.verdicts.paired import typical
from pytest_infer.verdicts.paired.tail import TailTrial
from pytest_infer.verdicts.paired.typical import MAX_LATE_PAIRS, MIN_PAIRS, Finding


class Trial:
    """The paired check of one benchmark or generation, which judges each named series by itself:

        while trial.is_open:
            trial.add(pairing.pair(trial.calls_wanted))

    `tolerances` has each series that is judged, and each metric of `own_tails`, which belong to `WHOLE`.
    """

    def __init__(
        self,
        tolerances: Mapping[str, float],
        own_tails: Mapping[str, Tail] = {},
        *,
        is_known_to_differ: bool = False,
    ) -> None:
        self.tails = {metric: TailTrial(metric, tolerances[metric], own) for metric, own in own_tails.items()}
        self._series = {
            name: _Series(tolerance, list(self.tails.values()) if name == WHOLE else [], is_known_to_differ)
            for name, tolerance in tolerances.items()
            if name not in TAIL_METRICS
        }

    def add(self, pairs: Mapping[str, Pair]) -> None:
        for name, series in self._series.items():
            if not series.has_regressed:
                series.add(pairs[name])

    @property
    def is_open(self) -> bool:
        """True while more pairs are wanted. After one regression, only a second that is in sight is."""
        undecided = [series for series in self._series.values() if series.is_open]
        if any(series.has_regressed for series in self._series.values()):
            return any(series.is_slower for series in undecided)
        return bool(undecided)

    @property
    def calls_wanted(self) -> int:
        """The calls a side that the tail asks of the next pair."""
        return max(series.calls_wanted for series in self._series.values())

    def other_ms(self, series: str) -> float | None:
        """The other side's typical time in the pairs so far."""
        times_ms = [pair.other_ms for pair in self._series[series].pairs if pair.other_ms]
        return statistics.median(times_ms) if times_ms else None

    @property
    def findings(self) -> dict[str, Finding]:
        """What the pairs show about the typical value of each series."""
        return {name: series.typical for name, series in self._series.items()}


class _Series:
    """The pairs of one series, and the verdicts on its typical value and its tails."""

    typical: Finding

    def __init__(self, tolerance: float, tails: Sequence[TailTrial], is_known_to_differ: bool) -> None:
        self._tolerance, self._tails, self._is_known_to_differ = tolerance, tails, is_known_to_differ
        self.pairs: list[Pair] = []

    def add(self, pair: Pair) -> None:
        self.pairs.append(pair)
        found = typical.judge(self.pairs, self._tolerance, is_known_to_differ=self._is_known_to_differ)
        # Pairs that are drawn for the tail do not reopen a verdict, unless they show a slowdown.
        if len(self.pairs) == 1 or found.verdict != "inconclusive" or not self._typical_passed:
            self.typical = found
        for trial in self._tails:
            trial.add(pair)

    @property
    def has_regressed(self) -> bool:
        return bool(self.pairs) and self.typical.verdict == "regressed"

    @property
    def is_open(self) -> bool:
        if not self.pairs:
            return True
        count, tails = len(self.pairs), {trial.verdict for trial in self._tails}
        # A slower typical call slows the tail too, and is the better explanation.
        if self.typical.verdict == "regressed" or ("regressed" in tails and not self.is_slower):
            return False
        if self._typical_passed and "inconclusive" not in tails:
            return False
        if self.pairs[-1].out_of_time:
            suspected = self.is_slower or "inconclusive" in tails
            return count < (MAX_LATE_PAIRS if suspected else MIN_PAIRS)
        return True

    @property
    def calls_wanted(self) -> int:
        if self.pairs and self.is_slower:
            return 0
        return max((trial.calls_wanted for trial in self._tails), default=0)

    @property
    def _typical_passed(self) -> bool:
        return self.typical.verdict in ("ok", "improved")

    @property
    def is_slower(self) -> bool:
        return not self._typical_passed and self.typical.interval.ratio > 1 + self._tolerance
