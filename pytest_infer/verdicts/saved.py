"""Holds one result against another where nothing can be measured again: a log, an estimate, two files."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from pytest_infer.results.schema import Check, Result, Verdict
from pytest_infer.settings import Settings
from pytest_infer.verdicts import percentiles, scores, stored
from pytest_infer.verdicts.differences import differences
from pytest_infer.wording import figure

_SPEED = re.compile(r"(\w+_)?(qps|mean_ms)")
_BUSY_CPU_WAIT = 0.01


def checks(
    today: Result, saved: Result, *, tolerance: float | None = None, accuracy_tolerance: float | None = None
) -> list[Check]:
    """The stored checks of every score and benchmark in `today`."""
    directed = today.gated_scores
    speeds = [_SPEED.fullmatch(name) for name in today.metrics if name not in today.better]
    prefixes = list(dict.fromkeys(match[1] or "" for match in speeds if match))
    if today.source != saved.source:
        reason = f"this row is {today.source}, and the one that it is held against is {saved.source}"
        return [_unjudged(name, reason) for name in [*directed, *(_speed_of(today, p) for p in prefixes)]]
    found = [scores.check(name, today, saved, accuracy_tolerance, tuple) for name in directed]
    return found + [check for prefix in prefixes for check in timings(prefix, today, saved, tolerance)]


def timings(prefix: str, today: Result, saved: Result, tolerance: float | None) -> list[Check]:
    name = _speed_of(today, prefix)
    if today.is_hosts_own(name):
        return [_unjudged(name, "checks on timings need the real device")]
    if name not in saved.metrics:
        return [Check(metric=name, kind="stored", verdict="new")]
    if reason := unlike_conditions(prefix, today, saved):
        return [_unjudged(name, reason)]
    if min(today.metrics[name], saved.metrics[name]) <= 0:
        return [_unjudged(name, f"{name} is not above 0, so it cannot be compared")]
    if tolerance is None:
        # An estimate has no noise.
        exact = today.source == "estimated"
        tolerance = Settings.tolerance if exact else stored.default_tolerance(saved.history.get(name, ()))
    now, before = today.timings(prefix), saved.timings(prefix)
    if stored.is_server(today.timed_on.get(prefix, ""), now, before):
        return [stored.check_server(prefix, now, before, tolerance)]
    if "qps" in now:
        found = [stored.check_qps(prefix, now, before, tolerance)]
    else:
        found = [_check_mean(prefix, now, before, tolerance)]
    if "p99_ms" in now and before.get("p99_ms", 0) > 0:
        found.append(_check_tail(prefix, now, before, tolerance, today.quantiles_ms.get(prefix, ())))
    return found


def unlike_conditions(prefix: str, today: Result, saved: Result) -> str | None:
    """Why two benchmarks cannot be compared, if they cannot."""
    ours, theirs = (
        {**row.machine, "batch": row.batch, "threads": row.threads, "inputs": row.timed_on.get(prefix)}
        for row in (today, saved)
    )
    if None in (ours["inputs"], theirs["inputs"]):
        del ours["inputs"], theirs["inputs"]
    changed = differences(ours, theirs)
    return f"stored timings are not compared, since they were taken otherwise: {changed}" if changed else None


def _speed_of(result: Result, prefix: str) -> str:
    return prefix + ("qps" if prefix + "qps" in result.metrics else "mean_ms")


def _unjudged(metric: str, reason: str) -> Check:
    return Check(metric=metric, kind="stored", verdict="unjudged", message=reason)


def _check_mean(prefix: str, now: Mapping[str, float], before: Mapping[str, float], allowed: float) -> Check:
    ratio = now["mean_ms"] / before["mean_ms"]
    if ratio <= 1 + allowed:
        verdict: Verdict = "improved" if ratio < 1 / (1 + allowed) else "ok"
        return stored.checked(prefix, "mean_ms", verdict, now, before, allowed, None)
    message = (
        f"{prefix}mean_ms regressed: {figure(now['mean_ms'])} against the stored "
        f"{figure(before['mean_ms'])}, and {allowed * 100:g}% is allowed. "
        f"--infer-stored-tolerance={math.ceil((ratio - 1) * 100)}% would pass."
    )
    return stored.checked(prefix, "mean_ms", "regressed", now, before, allowed, message)


def _check_tail(
    prefix: str,
    now: Mapping[str, float],
    before: Mapping[str, float],
    tolerance: float,
    quantiles_ms: Sequence[float],
) -> Check:
    calls = int(now.get("calls", 0))
    if quantiles_ms and calls and "mean_ms" in now:
        return stored.check_tail(prefix, now, before, tolerance, partial(_fewest_slower, quantiles_ms, calls))
    allowed = stored.tail_tolerance(tolerance)
    check = stored.checked(prefix, "p99_ms", "ok", now, before, allowed, None)
    if now["p99_ms"] <= before["p99_ms"] * (1 + allowed):
        return check
    facts = f"{figure(now['p99_ms'])} against the stored {figure(before['p99_ms'])}"
    needed = percentiles.calls_needed(99)
    if calls >= needed and now.get("cpu_wait", 0) < _BUSY_CPU_WAIT:
        message = f"{prefix}p99_ms regressed: {facts}, and {allowed * 100:g}% is allowed."
        return replace(check, verdict="regressed", message=message)
    message = f"{prefix}p99_ms is not settled: {facts}, but it takes {needed} undisturbed calls to tell"
    return replace(check, verdict="inconclusive", message=message)


def _fewest_slower(quantiles_ms: Sequence[float], calls: int, limit_ms: float) -> int:
    above = sum(quantile_ms > limit_ms for quantile_ms in quantiles_ms)
    return max(0, above - 1) * calls // max(1, len(quantiles_ms) - 1)
