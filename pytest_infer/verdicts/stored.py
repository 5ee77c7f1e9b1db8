"""Holds today's timings against those that a baseline stored."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pytest_infer.results.schema import Check, Verdict
from pytest_infer.verdicts import percentiles
from pytest_infer.wording import figure

_FIRST_TOLERANCE = 0.5
# The floor covers machines of one kind that differ. The cap keeps a doubling from ever passing.
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.3, 0.75
_RUNS_FOR_SPREAD = 5
_DEVIATIONS = 4
_MEAN_SUPPORT = 1 / 3
_MIN_TAIL_TOLERANCE = 1.0
_STEADY = {"relative_time": "against the core's speed, a call", "min_ms": "the fastest call"}

Figures = Mapping[str, float]


def default_tolerance(qps_on_record: Sequence[float]) -> float:
    if len(qps_on_record) < _RUNS_FOR_SPREAD:
        return _FIRST_TOLERANCE
    spread = statistics.stdev(map(math.log, qps_on_record))
    return round(min(_MAX_TOLERANCE, max(_MIN_TOLERANCE, math.expm1(_DEVIATIONS * spread))), 2)


def tail_tolerance(tolerance: float) -> float:
    return max(_MIN_TAIL_TOLERANCE, 2 * tolerance)


def unhindered_qps(figures: Figures) -> float:
    """QPS without the time that the engine spent ready to run while other work had its cores."""
    return figures["qps"] / (1 - figures.get("cpu_wait", 0))


def check_qps(prefix: str, today: Figures, saved: Figures, tolerance: float) -> Check:
    """On a shared host the mean can swing by half for seconds, and an undisturbed call far less.

    So that call decides if the mean bears it out, and the mean alone only when it is far off.
    """
    mean = unhindered_qps(saved) / unhindered_qps(today) - 1
    raw = saved["qps"] / today["qps"] - 1
    steadiest = next((name for name in _STEADY if today.get(name, 0) > 0 and saved.get(name, 0) > 0), None)
    fastest = today[steadiest] / saved[steadiest] - 1 if steadiest else mean
    call = _STEADY.get(steadiest or "", "the mean call")
    passing = max(min(fastest, mean / _MEAN_SUPPORT), math.sqrt(1 + mean) - 1)
    facts = f"{figure(today['qps'])} against the stored {figure(saved['qps'])}"
    verdict: Verdict = "ok"
    message = None
    if passing > tolerance and raw > 0:
        verdict = "regressed"
        message = (
            f"{prefix}qps regressed: {facts}; {call} takes {fastest:+.0%}"
            + (f", and the mean one, less waits for the CPU, {mean:+.0%}" if steadiest else "")
            + f"; {tolerance * 100:g}% is allowed. "
            f"--infer-stored-tolerance={math.ceil(passing * 100)}% would pass."
        )
    elif max(raw, mean) > tolerance:
        verdict = "inconclusive"
        doubt = _busy(today) if mean <= tolerance else f"{call} takes only {fastest:+.0%}"
        if passing > tolerance:
            doubt = f"{call} takes {fastest:+.0%}: the baseline may have been saved on a busy machine"
        message = f"{prefix}qps is not settled: {facts}, but {doubt}"
    elif 1 + max(fastest, mean, raw) < 1 / (1 + tolerance):
        verdict = "improved"
    return checked(prefix, "qps", verdict, today, saved, tolerance, message)


def is_server(timed_on: str, *sides: Figures) -> bool:
    has_latencies = all(side.get(name, 0) > 0 for side in sides for name in ("p50_ms", "min_ms"))
    return "scenario server" in timed_on and has_latencies


def check_server(prefix: str, today: Figures, saved: Figures, tolerance: float) -> Check:
    """A server's QPS is only the rate at which queries came, and its queue magnifies any noise.

    So the median decides, if the fastest query bears it out.
    """
    median, fastest = (today[name] / saved[name] - 1 for name in ("p50_ms", "min_ms"))
    facts = f"{figure(today['p50_ms'])} against the stored {figure(saved['p50_ms'])}"
    verdict: Verdict = "improved" if 1 + max(median, fastest) < 1 / (1 + tolerance) else "ok"
    message = None
    if (passing := min(median, fastest)) > tolerance:
        verdict = "regressed"
        message = (
            f"{prefix}p50_ms regressed: {facts}; the fastest query takes {fastest:+.0%}; "
            f"{tolerance * 100:g}% is allowed. "
            f"--infer-stored-tolerance={math.ceil(passing * 100)}% would pass."
        )
    elif median > tolerance:
        verdict = "inconclusive"
        message = f"{prefix}p50_ms is not settled: {facts}, but the fastest query takes only {fastest:+.0%}"
    return checked(prefix, "p50_ms", verdict, today, saved, tolerance, message)


def check_tail(
    prefix: str, today: Figures, saved: Figures, tolerance: float, calls_slower_than: Callable[[float], int]
) -> Check:
    tolerance = tail_tolerance(tolerance)
    limit_ms = saved["p99_ms"] * (1 + tolerance)
    if today["p99_ms"] <= limit_ms:
        return checked(prefix, "p99_ms", "ok", today, saved, tolerance, None)
    calls, slow_calls = int(today["calls"]), calls_slower_than(limit_ms)
    facts = (
        f"{figure(today['p99_ms'])} against the stored {figure(saved['p99_ms'])}, with {slow_calls} of "
        f"{calls} calls above the {figure(limit_ms)} ms allowed"
    )
    # As many calls as the waits for the CPU could have pushed over the limit are forgiven.
    waited_ms = today.get("cpu_wait", 0) * today["mean_ms"] * calls
    forgiven = int(waited_ms / (limit_ms - saved["p99_ms"]))
    if percentiles.judge(calls, max(0, slow_calls - forgiven), 99) == "breached":
        message = f"{prefix}p99_ms regressed: {facts}."
        return checked(prefix, "p99_ms", "regressed", today, saved, tolerance, message)
    doubt = _busy(today) if forgiven else "that is too few to tell; raise --infer-duration"
    message = f"{prefix}p99_ms is not settled: {facts}, but {doubt}"
    return checked(prefix, "p99_ms", "inconclusive", today, saved, tolerance, message)


def overall(checks: Sequence[Check]) -> Check:
    """One metric over several loads. Noise only slows a model, so one good load clears it."""
    if good := [check for check in checks if check.verdict in ("ok", "improved")]:
        return good[0]
    if doubtful := [check for check in checks if check.verdict == "inconclusive"]:
        return doubtful[0]
    best = min(checks, key=lambda check: abs(check.change or 0))
    return replace(best, message=f"{best.message} It was so on each of {len(checks)} loads.")


def _busy(today: Figures) -> str:
    return f"the machine was busy: the engine waited for its cores {today.get('cpu_wait', 0):.0%} of the time"


def checked(
    prefix: str,
    metric: str,
    verdict: Verdict,
    today: Figures,
    saved: Figures,
    tolerance: float,
    message: str | None,
) -> Check:
    return Check(
        metric=prefix + metric,
        kind="stored",
        verdict=verdict,
        value=today[metric],
        baseline=saved[metric],
        change=today[metric] / saved[metric] - 1,
        tolerance=tolerance,
        message=message,
    )
