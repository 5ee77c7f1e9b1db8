"""Checks from paired timings, with their advice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import Check
from pytest_infer.verdicts.limits import Limit
from pytest_infer.verdicts.paired.intervals import CONFIDENCE, Interval
from pytest_infer.verdicts.paired.tail import TailFinding
from pytest_infer.verdicts.paired.trial import TokenTrial, Trial
from pytest_infer.verdicts.paired.typical import Finding
from pytest_infer.verdicts.tolerances import (
    Tolerances,
    allowance,
    allowed_change,
    explained,
    flag_advice,
    marker_advice,
    passing_change,
    rounded_up_percent,
)
from pytest_infer.wording import percent

# A tail differs from run to run, so the tolerance that is advised leaves room.
_TAIL_MARGIN = 1.25
_SUBJECTS = {"qps": "the typical call", "p99_ms": "the slowest call in 100", "mean_ms": "the mean call"}
_TOKEN_SUBJECTS = {"ttft": "the first token", "tpot": "each later token"}


def tolerance_by_metric(tolerances: Tolerances, saved: Measurement) -> dict[str, float]:
    """The mean has the tail's tolerance. It is there for stalls too rare for p99, and is as noisy."""
    own = {each: tolerances.share_for(saved.name(each), saved.metrics.get(each)) for each in _SUBJECTS}
    typical = tolerances.paired if own["qps"] is None else own["qps"]
    # Whatever slows the typical call slows the tail too, so the tail is never held tighter by default.
    tail = max(typical, tolerances.tail)
    return {"qps": typical} | {
        each: tail if (share := own[each]) is None else share for each in ("p99_ms", "mean_ms")
    }


def checks(
    measured: Measurement, trial: Trial, by_metric: Mapping[str, float], tolerances: Tolerances
) -> list[Check]:
    """The typical call's check comes first."""
    return [
        _typical_check(measured, "qps", _SUBJECTS["qps"], trial.typical, by_metric["qps"], tolerances),
        *(
            _tail_check(
                measured.name(metric), _SUBJECTS[metric], each.finding(), by_metric[metric], tolerances
            )
            for metric, each in trial.tails.items()
        ),
    ]


def tolerance_by_series(
    tolerances: Tolerances, measured: Measurement, saved: Measurement
) -> dict[str, float]:
    """For `ttft` and `tpot`, as far as today's generation has them."""
    names = {series: f"{series}_ms" for series in _TOKEN_SUBJECTS if f"{series}_ms" in measured.metrics}
    own = {
        series: tolerances.share_for(saved.name(name), saved.metrics.get(name) or measured.metrics[name])
        for series, name in names.items()
    }
    return {series: tolerances.paired if share is None else share for series, share in own.items()}


def token_checks(
    measured: Measurement, trial: TokenTrial, by_series: Mapping[str, float], tolerances: Tolerances
) -> list[Check]:
    """A regression also says how the other part of a request did."""
    found = trial.findings
    checks = {
        series: _typical_check(
            measured, f"{series}_ms", _TOKEN_SUBJECTS[series], each, by_series[series], tolerances
        )
        for series, each in found.items()
    }
    red = [series for series, check in checks.items() if check.verdict == "regressed"]
    if len(red) != 1 or len(checks) == 1:
        return list(checks.values())
    (other,) = checks.keys() - {red[0]}
    state = "is not settled" if checks[other].verdict == "inconclusive" else "did not get slower"
    remark = f"{_TOKEN_SUBJECTS[other].capitalize()} {state} ({percent(found[other].interval.ratio - 1)})."
    checks[red[0]] = explained(checks[red[0]], [remark])
    # Pairing stops at a regression, so the other part is left open only for lack of pairs.
    return [check for check in checks.values() if check.verdict != "inconclusive"]


def progress(seen: Interval) -> str:
    rate, low, high = (percent(1 / ratio - 1) for ratio in (seen.ratio, seen.high, seen.low))
    return f"speed {rate} ({low} to {high}) after {_pairs(seen.pairs)}"


def _typical_check(
    measured: Measurement,
    metric: str,
    subject: str,
    finding: Finding,
    tolerance: float,
    tolerances: Tolerances,
) -> Check:
    name, seen = measured.name(metric), finding.interval
    ratios = (
        (1 / seen.ratio, 1 / seen.high, 1 / seen.low)
        if metric == "qps"
        else (seen.ratio, seen.low, seen.high)
    )
    change, low, high = (ratio - 1 for ratio in ratios)
    check = Check(
        metric=name,
        kind="paired",
        verdict=finding.verdict,
        change=change,
        low=low,
        high=high,
        tolerance=tolerance,
        pairs=seen.pairs,
    )
    evidence = f"{CONFIDENCE:.0%} interval {percent(low)} to {percent(high)}, {_pairs(seen.pairs)} of loads"
    if finding.verdict == "regressed":
        return _regressed(check, subject, evidence, seen.high, "--infer-tolerance", tolerances)
    if finding.verdict != "inconclusive":
        return check
    visible = max((1 + tolerance) * seen.ratio / seen.low, seen.ratio) - 1
    message = (
        f"{name} is not settled: {percent(change)} against the baseline ({evidence}). The smallest change "
        f"that could have failed is {percent(allowed_change(metric, visible))}; raise --infer-max-duration "
        "or --infer-tolerance"
    )
    return replace(check, message=message)


def _tail_check(
    name: str, subject: str, found: TailFinding, tolerance: float, tolerances: Tolerances
) -> Check:
    check = Check(
        metric=name,
        kind="paired",
        verdict=found.verdict,
        change=found.ratio - 1,
        low=found.low and found.low - 1,
        tolerance=tolerance,
        pairs=found.pairs,
        calls=found.calls,
    )
    flag = "--infer-tail-tolerance"
    least = "" if found.low is None else f"at least {percent(found.low - 1)}, "
    evidence = f"{least}{_pairs(found.pairs)} of loads"
    if found.verdict == "regressed":
        return _regressed(check, subject, evidence, found.ratio * _TAIL_MARGIN, flag, tolerances)
    if found.verdict != "inconclusive":
        return check
    message = (
        f"{name} is not settled: {percent(found.ratio - 1)} against the baseline ({evidence}), and there "
        f"were too few slow calls to tell stalls from noise; raise --infer-max-duration or {flag}"
    )
    return replace(check, message=message)


def _regressed(check: Check, subject: str, evidence: str, high: float, flag: str, given: Tolerances) -> Check:
    """The tolerance that is advised leaves the usual room above the change, so that it settles quickly."""
    name, slowdown = check.metric, high * (1 + Tolerances.paired) - 1
    passing = passing_change(name, slowdown)
    lines = [
        f"{name} regressed: {percent(check.change or 0)} against the baseline, and "
        f"{allowance(name, check.tolerance or 0)}.",
        f"{subject.capitalize()} got slower, with both sides timed in turns ({evidence}).",
        marker_advice(name, passing)
        if name in given.by_metric
        else flag_advice(flag, rounded_up_percent(slowdown)),
    ]
    return replace(check, passing=passing, message="\n  ".join(lines))


def _pairs(count: int) -> str:
    return "1 pair" if count == 1 else f"{count} pairs"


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
