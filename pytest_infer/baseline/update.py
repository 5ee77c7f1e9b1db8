"""What a passing run changes in a baseline's entry."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace

from pytest_infer.results.metrics import direction_of
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.differences import differences

_MAX_HISTORY = 20
_DIGITS = 6


def accepted(result: Result) -> Result:
    """Today's state as an entry, without what varies from run to run and means nothing later."""
    entry = replace(
        deepcopy(result),
        id=result.test or result.id,
        device=None,
        host=None,
        worker=None,
        attempt=None,
        layers=[],
        quantiles_ms={},
        differences={},
        checks=[],
        notes=[],
        message=None,
    )
    entry.metrics = {
        name: value if name in result.better or isinstance(value, int) else _rounded(value)
        for name, value in result.metrics.items()
        if name != "build_ms" and not result.is_emulator_timing(name)
    }
    entry.history = {
        prefix + "qps": [_rounded(stored.unhindered_qps(result.measurement(prefix).metrics))]
        for prefix in result.timed_on
    }
    return entry


def advanced(saved: Result, result: Result) -> Result:
    """The entry after a run that was compared with it. Only what is new or better replaces anything.

    Speed and each score are updated separately, so that a gain in one lets no loss in another through.
    """
    today = accepted(result)
    takes_timings = _faster(result) or (bool(result.timed_on) and not saved.timed_on)
    entry, other = (today, saved) if takes_timings else (deepcopy(saved), today)
    gains = {check.metric for check in result.checks if check.verdict in ("new", "improved")}
    for metric in other.better:
        if (metric in gains) != takes_timings or metric not in entry.metrics:
            entry.metrics[metric], entry.better[metric] = other.metrics[metric], other.better[metric]
            entry.scored_on.pop(metric, None)
            entry.scored_on.update({metric: other.scored_on[metric]} if metric in other.scored_on else {})
    if not takes_timings and not differences(result.machine, saved.machine):
        _add_timings(entry, today)
    return entry


def _faster(result: Result) -> bool:
    speeds = [
        check for check in result.checks if check.metric in {prefix + "qps" for prefix in result.timed_on}
    ]
    verdicts = {check.verdict for check in speeds if check.kind == "paired"} or {c.verdict for c in speeds}
    # A faster model with a worse tail would lower the bar for the next one's tail.
    worse_tail = any(
        direction_of(check.metric) == "lower" and (check.low or 0) > 0 for check in result.checks
    )
    return not worse_tail and "improved" in verdicts and verdicts <= {"improved", "new"}


def _add_timings(entry: Result, today: Result) -> None:
    for prefix, shapes in today.timed_on.items():
        if prefix not in entry.timed_on:
            entry.timed_on[prefix] = shapes
            entry.metrics = {n: v for n, v in today.metrics.items() if n.startswith(prefix)} | entry.metrics
        if entry.timed_on[prefix] == shapes:
            name = prefix + "qps"
            entry.history[name] = (entry.history.get(name, []) + today.history[name])[-_MAX_HISTORY:]


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")


def carried(entry: Result) -> Result:
    """An entry of another baseline, or a row of a report that served as one."""
    return entry if entry.history else accepted(entry)
