"""Whether a score's change could be chance: McNemar's test, the permutation test, and their correction.

Both tests rest on one idea. If two models are equally good, it is a coin's toss which of a sample's two
results is whose. So the change that was seen is set against the changes that swapping results would give.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pytest_infer.measure.scores.formula import Table

LEVEL = 0.01
"""How often chance may fail a case's scores, and again how often its classes and slices."""
_POWER = 0.8
# With fewer draws beyond the change, their share is too rough, and the normal curve says more.
_DRAWS_TO_COUNT = 40
_FEWEST_DRAWS = 10
_NORMAL = NormalDist()
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Chance:
    """What chance alone does to one score."""

    p_value: float
    """How often it gives a change at least as large, in the same direction."""
    deviation: float
    """The standard deviation of its changes."""
    draws: int | None = None
    """How many changes that was estimated from. None if it is exact."""
    step: float = 0.0
    """Half the distance between two changes that it can give."""

    def half_interval(self, level: float) -> float:
        """The smallest change that would be shown at this level."""
        z = -_NORMAL.inv_cdf(level)
        if self.draws:
            z = math.sqrt(self.draws * math.expm1((z / _wallace_factor(self.draws)) ** 2 / self.draws))
        return z * self.deviation + self.step

    def samples_needed(self, change: float, count: int, level: float) -> int:
        """About how many such samples would show this change four times in five, to two digits."""
        ratio = (self.half_interval(level) + _NORMAL.inv_cdf(_POWER) * self.deviation) / abs(change)
        needed = math.ceil(count * max(ratio**2, 2))
        step: int = 10 ** max(0, len(str(needed)) - 2)
        return math.ceil(needed / step) * step


def mcnemar(lost: int, gained: int, count: int) -> Chance:
    """The exact test of a share, from the samples that went each way."""
    flips, fewer = lost + gained, np.arange(min(lost, gained))
    log_ways = np.append(0, np.log((flips - fewer) / (fewer + 1)).cumsum())
    p_value = float(np.exp(log_ways - flips * math.log(2)).sum())
    return Chance(min(1.0, p_value), math.sqrt(flips) / count, step=1 / count)


def from_swaps(change: float, draws: Table, differing: int) -> Chance | None:
    """The permutation test. Each draw is the change after swapping a random half of the `differing` samples.

    None if too few draws have a score.
    """
    draws = np.abs(draws[np.isfinite(draws)])
    if len(draws) < _FEWEST_DRAWS:
        return None
    deviation = float(np.sqrt(np.mean(np.square(draws))))
    # A swap and its opposite are equally likely, so each draw also stands for its negative.
    if (beyond := int((draws >= abs(change) * (1 - _ROUNDING)).sum())) >= _DRAWS_TO_COUNT:
        p_value = beyond / (2 * len(draws))
    else:
        t = abs(change) / deviation if deviation else math.inf
        z = _wallace_factor(len(draws)) * math.sqrt(len(draws) * math.log1p(t * t / len(draws)))
        p_value = _NORMAL.cdf(-z)
    return Chance(max(p_value, least_p_value(differing)), deviation, len(draws))


def _wallace_factor(degrees: int) -> float:
    """Part of Wallace's formula, which turns Student's t into a normal deviate."""
    return (8 * degrees + 1) / (8 * degrees + 3)


def least_p_value(differing: int) -> float:
    """The p-value if every sample that differs went the same way."""
    return math.ldexp(1, -differing)


def corrected(level: float, differing: Iterable[int]) -> float:
    """The level for each of several tests, by Bonferroni's rule with Tarone's refinement.

    A test with too few differing samples to reach that level can raise no false alarm, so it is not counted.
    """
    least = sorted(map(least_p_value, differing))
    tests = next((count for count in range(1, len(least)) if least[count] >= level / count), len(least))
    return level / max(1, tests)
