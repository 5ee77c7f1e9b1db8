"""Judges a limit on a percentile by the count of slow calls, as MLPerf LoadGen does."""

from __future__ import annotations

import math
from functools import cache

from pytest_infer.results.schema import Verdict

_RISK = 0.01


def judge(calls: int, slow_calls: int, percent: float) -> Verdict:
    """`ok` or `breached` where the count says so with 99% confidence, else `inconclusive`."""
    slow_share = 1 - percent / 100
    # LoadGen never trusts a run that is too short to forgive one slow call.
    if _at_most(max(slow_calls, 1), calls, slow_share) < _RISK:
        return "ok"
    if _at_most(calls - slow_calls, calls, 1 - slow_share) < _RISK:
        return "breached"
    return "inconclusive"


@cache
def calls_needed(percent: float, slow_calls: int = 0) -> int:
    """The fewest calls that can show a limit to hold: 64 for p90, 662 for p99."""
    low, high = slow_calls, slow_calls + 1
    while judge(high, slow_calls, percent) != "ok":
        low, high = high, high * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if judge(middle, slow_calls, percent) == "ok" else (middle, high)
    return high


def _at_most(count: int, trials: int, chance: float) -> float:
    """The binomial distribution function, summed from its largest term."""
    if count >= trials:
        return 1.0
    if count > trials * chance:
        return 1 - _at_most(trials - count - 1, trials, 1 - chance)
    log_ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
    term = math.exp(log_ways + count * math.log(chance) + (trials - count) * math.log1p(-chance))
    total = 0.0
    for k in range(count, -1, -1):
        total += term
        term *= k / (trials - k + 1) * (1 - chance) / chance
        if term <= total * 1e-15:
            break
    return total
