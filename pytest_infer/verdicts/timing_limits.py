"""Judges limits on one load's timings, and says how many more calls would settle them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytest_infer.results.measurement import Timings
from pytest_infer.results.metrics import SUSTAINED, direction_of, percentile_of
from pytest_infer.results.schema import Check
from pytest_infer.verdicts import limits, percentiles
from pytest_infer.verdicts.limits import Limit
from pytest_infer.wording import figure

_UNITS = {"": "calls", "ttft": "requests", "tpot": "requests", "itl": "token gaps"}


def on_percentiles(marked: Iterable[Limit], label: str) -> dict[Limit, tuple[str, float]]:
    """Each limit on a percentile under this label, with its series and its percent."""
    series_of = {"".join(f"{part}_" for part in (label, series) if part): series for series in _UNITS}
    return {
        limit: (series_of[parts[0]], parts[1])
        for limit in marked
        if (parts := percentile_of(limit.metric)) and parts[0] in series_of
    }


def shortfall(marked: Iterable[Limit], measured: Timings) -> float:
    """How many more calls the unsettled limits on percentiles ask for, as a share of those made."""
    found, shares = checks(marked, measured), [0.0]
    for limit, (series, percent) in on_percentiles(found, measured.label).items():
        if found[limit].verdict == "inconclusive":
            count = len((measured.raw.without_waits or measured).raw.series_ns[series])
            # Each check risks a false verdict, so there are few: once there are enough calls, they double.
            lacking = percentiles.calls_needed(percent) - count
            shares.append(min(lacking + 5, count * 4) / count if lacking > 0 else 1.0)
    return max(shares)


def are_met(marked: Iterable[Limit], measured: Timings) -> bool:
    """True if no measured value is beyond its limit, and no slow call leaves a percentile open."""
    found = checks(marked, measured)
    slow = (
        (measured.raw.series_ns[series] > limit.value * 1e6).any()
        for limit, (series, _) in on_percentiles(found, measured.label).items()
        if found[limit].verdict == "inconclusive"
    )
    return not any(map(is_beyond, found.values())) and not any(slow)


def has_open_breach(marked: Iterable[Limit], measured: Timings) -> bool:
    return any(
        each.verdict == "inconclusive" and is_beyond(each) for each in checks(marked, measured).values()
    )


def is_beyond(check: Check) -> bool:
    """True if the measured value breaks its limit, whether or not that is shown."""
    if check.value is None or check.limit is None:
        return False
    return check.value > check.limit if check.bound == "max" else check.value < check.limit


def closed(check: Check) -> Check:
    """The check once measuring has ended. A percentile that is beyond its limit cannot pass as open."""
    if check.verdict != "inconclusive" or not (percentile_of(check.metric) and is_beyond(check)):
        return check
    message = f"{check.metric} is {figure(check.value or 0)}, which is beyond its limit, and {check.message}"
    return replace(check, verdict="unjudged", message=message)


def checks(marked: Iterable[Limit], measured: Timings) -> dict[Limit, Check]:
    """A check for each limit that is on one of these timings.

    Where waits for other processes are known, a limit that does not hold is judged without them.
    """
    found = _as_measured(marked, measured)
    open_limits = [limit for limit, check in found.items() if check.verdict != "ok"]
    if (net := measured.raw.without_waits) is None or not measured.metrics.get("cpu_wait"):
        return found
    return found | {
        limit: check
        for limit, check in _as_measured(open_limits, net).items()
        if (limit.bound == "min") == (direction_of(limit.metric) == "higher")
    }


def _as_measured(marked: Iterable[Limit], measured: Timings) -> dict[Limit, Check]:
    values = {measured.name(name): value for name, value in measured.metrics.items()}
    found = {limit: limits.judge(limit, values[limit.metric]) for limit in marked if limit.metric in values}
    for limit in found if measured.raw.has_fallen else ():
        if (limit.bound, limit.metric) == ("min", measured.name("qps")):
            check, overall = limits.judge(limit, measured.metrics[SUSTAINED]), figure(measured.metrics["qps"])
            fell = f". That is its last third, since the speed fell; the whole run gave {overall}"
            found[limit] = replace(check, message=check.message and check.message + fell)
    for limit, (series, percent) in on_percentiles(found, measured.label).items():
        if limit.bound == "max" and (times_ns := measured.raw.series_ns.get(series)) is not None:
            counts = len(times_ns), int((times_ns > limit.value * 1e6).sum())
            check = limits.judge_percentile(limit, percent, values[limit.metric], *counts, _UNITS[series])
            if check.verdict == "ok" and measured.raw.queue_grows:
                doubt = "queries arrive faster than they are answered, so a longer run would breach it"
                check = _doubted(limit, check, doubt)
            found[limit] = check
    return found


def _doubted(limit: Limit, check: Check, doubt: str) -> Check:
    return replace(check, verdict="inconclusive", message=f"{limit} is not settled: {doubt}")
