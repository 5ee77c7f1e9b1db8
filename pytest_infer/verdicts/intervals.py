"""The statistics of paired timings. Pure: it reads no clock and writes no text.

The unit of evidence is one fresh pair of loads, summed up as the log of today's time over the other side's.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from pytest_infer.results.schema import Verdict

CONFIDENCE = 0.98
MIN_PAIRS = 3
# Each check of the interval risks a false verdict, so it is checked only at these counts of pairs.
CHECKPOINTS = (6, 12, 24, 48, 96, 192, 384)
_TRIMMED_SHARE = 0.2


@dataclass(frozen=True)
class Interval:
    """Today's time over the other side's: above 1, today is slower."""

    ratio: float
    low: float
    high: float
    pairs: int


@dataclass(frozen=True)
class Pair:
    """One pair of loads: for each metric, the log of today's time over the other side's."""

    log_ratios: Mapping[str, float]
    budget_spent: float
    """The share of the time allowed that had gone when this pair ended."""


@dataclass(frozen=True)
class Finding:
    """What the pairs showed about one metric."""

    verdict: Verdict
    interval: Interval | None


def interval(log_ratios: Sequence[float]) -> Interval:
    """The trimmed mean with Tukey and McLaughlin's interval, which a few spoilt pairs cannot move."""
    values, count = sorted(log_ratios), len(log_ratios)
    cut = int(count * _TRIMMED_SHARE)
    kept = values[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(statistics.variance(winsorized) * (count - 1) / (len(kept) * (len(kept) - 1)))
    centre, reach = statistics.fmean(kept), student_t(len(kept) - 1) * error
    return Interval(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach), count)


def settle(pairs: Iterable[Pair], tolerances: Mapping[str, float]) -> dict[str, Finding]:
    """Draws pairs until every metric is settled, one has regressed, or there are no more."""
    trials = {metric: _Trial(tolerance) for metric, tolerance in tolerances.items()}
    spent_before = 0.0
    for drawn, pair in enumerate(pairs, 1):
        # A slow model gets few pairs. A check at half time leaves the other half for confirming.
        half_time = spent_before < 0.5 <= pair.budget_spent
        spent_before = pair.budget_spent
        for metric in trials.keys() & pair.log_ratios.keys():
            trials[metric].add(pair.log_ratios[metric], check=half_time)
        # Once the time is up, pairs are drawn only to confirm a slowdown.
        if pair.budget_spent >= 1 and drawn >= MIN_PAIRS:
            for trial in trials.values():
                trial.check()
            if not any(trial.confirming for trial in trials.values()):
                break
        verdicts = {trial.finding.verdict for trial in trials.values()}
        if "regressed" in verdicts or "inconclusive" not in verdicts:
            break
    for trial in trials.values():
        trial.check()
    return {metric: trial.finding for metric, trial in trials.items()}


class _Trial:
    """One metric. A slowdown counts once two separate sets of pairs have each shown it."""

    def __init__(self, tolerance: float) -> None:
        self.finding = Finding("inconclusive", None)
        self._allowed = 1 + tolerance
        self._log_ratios: list[float] = []
        self._suspected = False

    @property
    def confirming(self) -> bool:
        return self._suspected and len(self._log_ratios) < MIN_PAIRS

    def add(self, log_ratio: float, *, check: bool) -> None:
        self._log_ratios.append(log_ratio)
        if check or len(self._log_ratios) in CHECKPOINTS:
            self.check()

    def check(self) -> None:
        if self.finding.verdict != "inconclusive" or len(self._log_ratios) < MIN_PAIRS:
            return
        seen = interval(self._log_ratios)
        verdict: Verdict = "inconclusive"
        if seen.low > self._allowed and self._suspected:
            verdict = "regressed"
        elif seen.low > self._allowed:
            self._suspected, self._log_ratios = True, []
        elif seen.high < self._allowed:
            verdict = "improved" if seen.high < 1 / self._allowed else "ok"
        self.finding = Finding(verdict, seen)


@cache
def student_t(degrees: int, confidence: float = CONFIDENCE) -> float:
    """The t that holds this share of Student's distribution between -t and t."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, degrees) < confidence else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _central_mass(angle: float, degrees: int) -> float:
    """With t = sqrt(degrees) tan(angle), the density is a power of the cosine, which integrates by parts."""
    sine, cosine = math.sin(angle), math.cos(angle)
    part, whole = (angle, math.pi / 2) if degrees % 2 else (sine, 1.0)
    for power in range(2 if degrees % 2 else 3, degrees, 2):
        part = (cosine ** (power - 1) * sine + (power - 1) * part) / power
        whole *= (power - 1) / power
    return part / whole
