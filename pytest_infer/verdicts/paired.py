"""Checks from paired timings, with their advice."""

from __future__ import annotations

import math

from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import Check
from pytest_infer.verdicts.intervals import CONFIDENCE, Finding, Interval
from pytest_infer.verdicts.limits import Limit
from pytest_infer.verdicts.tolerances import Tolerances, marker_advice

_SUBJECTS = {"qps": "the typical call", "p99_ms": "the slowest call in 100", "mean_ms": "the mean call"}


def tolerance_by_metric(tolerances: Tolerances, saved: Measurement) -> dict[str, float]:
    """The mean has the tail's tolerance. It is there for stalls too rare for p99, and is as noisy."""
    own = {each: tolerances.share_for(saved.name(each), saved.metrics.get(each)) for each in _SUBJECTS}
    typical = tolerances.paired if own["qps"] is None else own["qps"]
    # Whatever slows the typical call slows the tail too, so the tail is never held tighter by default.
    tail = max(typical, tolerances.tail)
    return {"qps": typical} | {
        each: tail if (share := own[each]) is None else share for each in ("p99_ms", "mean_ms")
    }


def check(
    measured: Measurement, metric: str, finding: Finding, tolerance: float, tolerances: Tolerances
) -> Check:
    name, seen = measured.name(metric), finding.interval
    message: str | None = None
    if seen is None:
        message = f"{name} is not settled: there was time for too few pairs; raise --infer-max-duration"
        return Check(metric=name, kind="paired", verdict=finding.verdict, message=message)
    flag = "--infer-tolerance" if metric == "qps" else "--infer-tail-tolerance"
    slowdown = (
        f"{_SUBJECTS[metric]} takes {seen.ratio - 1:+.1%} against the baseline's model ({CONFIDENCE:.0%} "
        f"interval {seen.low - 1:+.1%} to {seen.high - 1:+.1%}, {seen.pairs} pairs of loads)"
    )
    if finding.verdict == "regressed":
        passing = f"{math.ceil((seen.high - 1) * 100)}%"
        advice = (
            marker_advice(name, f'"{passing}"')
            if name in tolerances.by_metric
            else f"{flag}={passing} would pass."
        )
        message = f"{name} regressed: {slowdown}, and {tolerance * 100:g}% is allowed. {advice}"
    elif finding.verdict == "inconclusive":
        visible = (1 + tolerance) * seen.ratio / seen.low - 1
        message = (
            f"{name} is not settled: {slowdown}. The smallest slowdown that could have been seen is "
            f"{visible:.1%}; raise --infer-max-duration or {flag}"
        )
    power = -1 if metric == "qps" else 1
    low, high = sorted(ratio**power - 1 for ratio in (seen.low, seen.high))
    return Check(
        metric=name,
        kind="paired",
        verdict=finding.verdict,
        change=seen.ratio**power - 1,
        low=low,
        high=high,
        tolerance=tolerance,
        pairs=seen.pairs,
        message=message,
    )


def speedups(seen: Interval) -> dict[str, float]:
    return {"speedup": 1 / seen.ratio, "speedup_low": 1 / seen.high, "speedup_high": 1 / seen.low}


def straddles(limit: Limit, seen: Interval) -> bool:
    return 1 / seen.high < limit.value < 1 / seen.low


def unsettled_speedup(limit: Limit, seen: Interval) -> Check:
    message = (
        f"{limit} is not settled: the speed-up lies between {1 / seen.high:.3f} and {1 / seen.low:.3f}; "
        "raise --infer-max-duration"
    )
    return limit.check("inconclusive", 1 / seen.ratio, message)
