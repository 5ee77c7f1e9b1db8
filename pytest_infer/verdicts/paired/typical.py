"""Judges the typical call, after every pair of loads."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_infer.measure.paired.pair import Pair
from pytest_infer.results.schema import Verdict
from pytest_infer.verdicts.paired.intervals import Interval, Prior, Sample

# The spread between pairs that loads alone cause, as measured for long calls on one core and for the rest.
_STEADY_BIAS, _BIAS, _PRIOR_PAIRS = 0.006, 0.015, 4
# A failure must also stand far from no change, if loads are assumed to differ as much as they ever have.
_WORST_BIAS, _WORST_PAIRS, _ERRORS_FROM_NO_CHANGE = 0.028, 6, 5.2
MIN_PAIRS = 3
MAX_LATE_PAIRS = 6
"""Once the time is up, a slowdown is followed up to this many pairs in all."""
# Loads can fall into a fast and a slow kind, which only more pairs show. They are had where they are cheap.
_CHEAP_PAIRS, _CHEAP_OK_S, _CHEAP_RED_S = 8, 1.0, 3.0
_PAIRS_FOR_A_GAIN = 12


@dataclass(frozen=True)
class Finding:
    """What the pairs showed about the typical call."""

    verdict: Verdict
    interval: Interval


def judge(pairs: Sequence[Pair], tolerance: float, *, is_known_to_differ: bool = False) -> Finding:
    """The verdict is `inconclusive` for as long as it is open.

    A failure usually needs more than an interval beyond the tolerance, so that thousands of unchanged cases
    stay green. Steady pairs need no more once the same model has failed at another batch size.
    """
    last, count, allowed = pairs[-1], len(pairs), 1 + tolerance
    steady = all(pair.steady for pair in pairs)
    noise = statistics.median(pair.error for pair in pairs)
    sample = Sample.of([pair.log_ratio for pair in pairs])
    bias = _BIAS if not steady else _STEADY_BIAS * (2 if sample.centre > math.log(allowed) else 1)
    seen = sample.running(Prior(math.hypot(bias, noise), _PRIOR_PAIRS))
    if (
        is_known_to_differ
        and steady
        and count > 1
        and min(seen.low, *(math.exp(pair.log_ratio) for pair in pairs)) > allowed
    ):
        return Finding("regressed", seen)
    if seen.low > allowed:
        costly = last.out_of_time or last.elapsed_s >= _CHEAP_RED_S
        enough = count >= (_CHEAP_PAIRS if not costly else MIN_PAIRS if steady else MAX_LATE_PAIRS)
        sceptical = Prior(math.hypot(_WORST_BIAS, noise), _WORST_PAIRS)
        real = sample.centre > _ERRORS_FROM_NO_CHANGE * sample.error(sceptical)
        lasting = statistics.fmean(pair.log_ratio for pair in pairs[-2:]) > math.log(allowed)
        # So few pairs count only if they agree with each other.
        agreed = count >= MAX_LATE_PAIRS or sample.variance < bias**2 or sample.fixed().low > allowed
        return Finding("regressed" if enough and real and lasting and agreed else "inconclusive", seen)
    if last.out_of_time and count >= MIN_PAIRS and seen.high >= allowed > sample.fixed().high:
        # This is the last look, so the narrower interval is valid.
        seen = sample.fixed()
    if count >= MIN_PAIRS and seen.high < 1 / allowed:
        return Finding("improved", seen)
    # A gain replaces the baseline's entry, so one that is in sight is worth a few more pairs.
    gaining = seen.ratio < 1 / allowed and count < (MIN_PAIRS if last.out_of_time else _PAIRS_FOR_A_GAIN)
    enough = count >= MIN_PAIRS or (steady and last.elapsed_s >= _CHEAP_OK_S)
    return Finding("ok" if seen.high < allowed and enough and not gaining else "inconclusive", seen)
