"""Puts what paired timings showed into checks and words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_infer.measure.paired.pair import WHOLE
from pytest_infer.measure.paired.traffic import MEAN
from pytest_infer.results.measurement import Timings
from pytest_infer.results.schema import Check
from pytest_infer.verdicts.limits import Limit
from pytest_infer.verdicts.paired.intervals import CONFIDENCE, Interval
from pytest_infer.verdicts.paired.tail import TailFinding
from pytest_infer.verdicts.paired.trial import Trial
from pytest_infer.verdicts.paired.typical import Finding
from pytest_infer.verdicts.tolerances import Tolerances, allowance, allowed_change, explained, with_noise
from pytest_infer.wording import figure, percent

# The room that "+noise" leaves above an accepted change. A tail differs more from run to run.
_NOISE, _TAIL_NOISE = 0.1, 0.3
_TAIL_SUBJECTS = {"p99_ms": "the slowest call in 100", "mean_ms": "the mean call"}
# The series that stands for each speed metric, and what messages call it.
_SERIES = {
    "qps": (WHOLE, "the typical call"),
    "p50_ms": (WHOLE, "the typical query, on the same arrivals,"),
    "mean_ms": (MEAN, "the mean query, on the same arrivals,"),
    "ttft_ms": ("ttft", "the first token"),
    "tpot_ms": ("tpot", "each later token"),
}


def trial_tolerances(tolerances: Tolerances, measured: Timings, saved: Timings) -> dict[str, float]:
    """The tolerances of a `Trial`: one for each series that the candidate has, and for the tail of calls."""
    sides = [_one_sides_tolerances(side, measured, saved) for side in (tolerances, tolerances.other) if side]
    return {name: min(side[name] for side in sides) for name in sides[0]}


def _one_sides_tolerances(tolerances: Tolerances, measured: Timings, saved: Timings) -> dict[str, float]:
    def own(metric: str, default: float) -> float:
        value = saved.metrics.get(metric) or measured.metrics.get(metric)
        noise = _TAIL_NOISE if metric in _TAIL_SUBJECTS else _NOISE
        return (
            default if (share := tolerances.share_for(measured.name(metric), value, noise)) is None else share
        )

    # A side whose tokens came in bursts has no `tpot_ms`.
    shared = [each for each in measured.speed_metrics if each != "tpot_ms" or each in saved.metrics]
    found = {_SERIES[metric][0]: own(metric, tolerances.paired) for metric in shared}
    if "p50_ms" in shared:
        found[MEAN] = own("mean_ms", max(found[WHOLE], tolerances.tail))
    elif WHOLE in found:
        # Whatever slows the typical call slows the tail too, so the tail is never held tighter by default.
        # The mean is there for stalls too rare for p99, and is as noisy.
        usual = max(found[WHOLE], tolerances.tail)
        if measured.name("qps") in tolerances.accepted:
            usual = (1 + found[WHOLE]) * (1 + tolerances.tail) - 1
        found |= {metric: own(metric, usual) for metric in _TAIL_SUBJECTS}
    return found


def checks(measured: Timings, trial: Trial, allowed: Mapping[str, float]) -> list[Check]:
    """The checks of a finished trial, those of typical values first. `allowed` has its tolerances."""
    judged = [*measured.speed_metrics, "mean_ms"]
    subjects = {metric: _SERIES[metric] for metric in judged if _SERIES[metric][0] in trial.findings}
    if measured.operation == "capacity":
        subjects["qps"] = (WHOLE, "its queue, as modelled from the highest throughput and a lone query,")
    elif "qps" in subjects and not trial.tails and "streams" in str(measured.timed_on):
        subjects["qps"] = (WHOLE, "the time per query under this load")
    found = {
        subject: _typical_check(
            measured, metric, subject, trial.findings[series], allowed[series], trial.other_ms(series)
        )
        for metric, (series, subject) in subjects.items()
    }
    red = [subject for subject, check in found.items() if check.verdict == "regressed"]
    if len(red) == 1:
        remarks = [_remark(subject, check) for subject, check in found.items() if subject != red[0]]
        found[red[0]] = explained(found[red[0]], remarks)
    tails = (
        _tail_check(measured.name(metric), _TAIL_SUBJECTS[metric], tail.finding(), allowed[metric])
        for metric, tail in trial.tails.items()
        if not _follows_the_typical_call(tail.finding(), trial.findings[WHOLE], allowed[metric])
    )
    every = [*found.values(), *tails]
    # Pairing stops at a regression, so the other metrics are then open only for lack of pairs.
    stopped = any(check.verdict == "regressed" for check in every)
    return [check for check in every if not (stopped and check.verdict == "inconclusive")]


def _follows_the_typical_call(tail: TailFinding, typical: Finding, tolerance: float) -> bool:
    """True if a tail has regressed only as much as the typical call has, which is the better explanation."""
    both = tail.verdict == typical.verdict == "regressed"
    return both and tail.ratio <= typical.interval.ratio * (1 + min(tolerance, Tolerances.tail))


def _remark(subject: str, check: Check) -> str:
    """Says how the other part of a request did."""
    state = "is not settled" if check.verdict == "inconclusive" else "did not get slower"
    return f"{subject.capitalize()} {state} ({percent(check.change or 0)})."


def progress(seen: Interval) -> str:
    rate, low, high = (percent(1 / ratio - 1) for ratio in (seen.ratio, seen.high, seen.low))
    return f"speed {rate} ({low} to {high}) after {_pairs(seen.pairs)}"


def _typical_check(
    measured: Timings,
    metric: str,
    subject: str,
    finding: Finding,
    tolerance: float,
    other_ms: float | None,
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
        baseline_ms=other_ms,
        value_ms=other_ms and other_ms * seen.ratio,
    )
    evidence = f"{CONFIDENCE:.0%} interval {percent(low)} to {percent(high)}, {_pairs(seen.pairs)} of loads"
    if finding.verdict == "regressed":
        return _regressed(check, subject)
    if finding.verdict != "inconclusive":
        return check
    visible = max((1 + tolerance) * seen.ratio / seen.low, seen.ratio) - 1
    message = (
        f"{name} is not settled: {percent(change)} against the baseline ({evidence}). The smallest change "
        f"that could have failed is {percent(allowed_change(metric, visible))}; raise --infer-max-duration "
        "or --infer-tolerance"
    )
    return replace(check, message=message)


def _tail_check(name: str, subject: str, found: TailFinding, tolerance: float) -> Check:
    check = Check(
        metric=name,
        kind="paired",
        verdict=found.verdict,
        change=found.ratio - 1,
        low=found.low and found.low - 1,
        tolerance=tolerance,
        pairs=found.pairs,
        calls=found.calls,
        baseline_ms=found.other_ms,
        value_ms=found.other_ms * found.ratio,
    )
    least = "" if found.low is None else f"at least {percent(found.low - 1)}, "
    evidence = f"{least}{_pairs(found.pairs)} of loads"
    if found.verdict == "regressed":
        return _regressed(check, subject)
    if found.verdict != "inconclusive":
        return check
    message = (
        f"{name} is not settled: {percent(found.ratio - 1)} against the baseline ({evidence}), and there "
        f"were too few slow calls to tell stalls from noise; raise --infer-max-duration or "
        f"--infer-tail-tolerance"
    )
    return replace(check, message=message)


def _regressed(check: Check, subject: str) -> Check:
    name, change = check.metric, check.change or 0
    times = ""
    if check.baseline_ms and check.value_ms:
        times = f" from {figure(check.baseline_ms)} to {figure(check.value_ms)} ms,"
    message = (
        f"{name} regressed: {percent(change)} against the baseline, and "
        f"{allowance(name, check.tolerance or 0)}.\n  {subject.capitalize()} got slower,{times} with both "
        f"sides timed in turns ({_pairs(check.pairs or 0)} of loads)."
    )
    return replace(check, passing=with_noise(change), message=message)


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
