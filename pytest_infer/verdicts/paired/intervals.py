"""Intervals for a ratio of times, from the logs of that ratio in several pairs of loads."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

CONFIDENCE = 0.95
"""That of `running`, over all the times that it is looked at."""
_FIXED_CONFIDENCE = 0.98
_TRIMMED_SHARE = 0.2
# This tunes a running interval to be narrowest from a few pairs to a few dozen.
_MIXTURE = 2
_FADING_PAIRS = 12


@dataclass(frozen=True)
class Interval:
    """The candidate's time over the other side's: above 1, it is slower."""

    ratio: float
    low: float
    high: float
    pairs: int


@dataclass(frozen=True)
class Prior:
    """What is assumed of the spread between pairs, until the pairs themselves outweigh it."""

    deviation: float
    weight: int
    """It counts as much as this many pairs do, at first."""

    def weight_after(self, pairs: int) -> float:
        """It fades, or it would hold back loads that differ far less than was assumed."""
        return self.weight * min(1, _FADING_PAIRS / pairs) ** 2


@dataclass(frozen=True)
class Sample:
    """The 20% trimmed mean of some logs, which a few spoilt pairs cannot move. Get one from `Sample.of`."""

    centre: float
    variance: float
    """That of one pair, by Tukey and McLaughlin's estimate."""
    degrees: int
    pairs: int

    @classmethod
    def of(cls, log_ratios: Sequence[float]) -> Sample:
        values, count = sorted(log_ratios), len(log_ratios)
        cut = int(count * _TRIMMED_SHARE)
        kept = values[cut : count - cut]
        winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
        mean = statistics.fmean(winsorized)
        squares = math.fsum((value - mean) ** 2 for value in winsorized)
        variance = count * squares / (len(kept) * max(1, len(kept) - 1))
        return cls(statistics.fmean(kept), variance, len(kept) - 1, count)

    def error(self, prior: Prior) -> float:
        """The standard error of the centre."""
        weight = prior.weight_after(self.pairs)
        pooled = weight * prior.deviation**2 + self.degrees * self.variance
        return math.sqrt(pooled / (weight + self.degrees) / self.pairs)

    def fixed(self) -> Interval:
        """Student's interval, which is valid if it is looked at once. It takes at least two pairs."""
        return self._interval(student_t(self.degrees) * math.sqrt(self.variance / self.pairs))

    def running(self, prior: Prior) -> Interval:
        """An interval that may be looked at after every pair: Lai's confidence sequence for Student's t."""
        degrees, mixed = prior.weight_after(self.pairs) + self.degrees, 1 + _MIXTURE * self.pairs
        growth = (mixed / (1 - CONFIDENCE) ** 2) ** (1 / (degrees + 1)) - 1
        return self._interval(math.sqrt(degrees * growth * mixed / (mixed - 1)) * self.error(prior))

    def _interval(self, reach: float) -> Interval:
        centre = self.centre
        return Interval(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach), self.pairs)


@cache
def student_t(degrees: int, confidence: float = _FIXED_CONFIDENCE) -> float:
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
