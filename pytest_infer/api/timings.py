"""What `benchmark()` and `generate()` share: timing until the limits are settled, and then comparing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pytest_infer.api.context import Context
from pytest_infer.comparison import timings
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure.timing_plan import Goal, TimingPlan
from pytest_infer.results.measurement import Timings
from pytest_infer.results.schema import Check
from pytest_infer.verdicts import timing_limits
from pytest_infer.verdicts.limits import Limit
from pytest_infer.wording import figure

_MAX_LOADS = 3

LimitChecks = dict[Limit, Check]


def time_and_judge(context: Context, plan: TimingPlan, timed_data: Callable[[], str]) -> Timings:
    """Times the case's loaded engine, records that, and compares it with the baseline."""
    runner, recorder = context.runner, context.recorder
    source = recorder.result.source
    limits = () if source == "emulated" else recorder.limits
    measured, settled = measure_until_settled(plan, limits, runner.engine(), runner.reload)
    if source == "emulated":
        measured = replace(measured, timed_on=None, shapes=[], quantiles_ms={}, curve=[], qps_over_time=[])
    if source in ("emulated", "estimated"):
        measured = recorder.add(measured, settled)
        recorder.add_judgement(timings.judge_once(context.case, measured))
        return measured
    if context.sink.wants_fingerprints:
        measured = replace(measured, timed_data=timed_data())
    measured = recorder.add(measured, settled)
    recorder.set_timed_model(runner.own_build.sha256)
    context.sink.timed(runner, plan.label, plan.batches)
    recorder.add_judgement(timings.judge(context.case, measured, plan))
    return measured


def measure_until_settled(
    plan: TimingPlan, limits: Sequence[Limit], engine: LoadedEngine, reload: Callable[[], LoadedEngine]
) -> tuple[Timings, LimitChecks]:
    """Returns the last load's timings and checks. A limit is breached only if two loads breached it."""
    prefix = f"{plan.label}_" if plan.label else ""
    percentiles = timing_limits.on_percentiles(limits, plan.label)
    goal = Goal(
        {limit.metric.removeprefix(prefix): at for limit, at in percentiles.items()},
        partial(timing_limits.shortfall, limits),
        partial(timing_limits.has_open_breach, limits),
        partial(timing_limits.are_met, limits),
    )
    measured = plan.measure(engine, goal)
    checks, notes = timing_limits.checks(limits, measured), list(measured.notes)
    earlier: LimitChecks = {}
    for _ in range(_MAX_LOADS - 1):
        if _breached(checks).keys() <= earlier.keys():
            break
        earlier |= _breached(checks)
        measured = plan.measure(reload(), goal)
        checks = timing_limits.checks(limits, measured)
        notes += measured.notes
    notes += [
        f"{earlier[limit].message}; a fresh load, shown here, did not confirm it"
        for limit in limits
        if limit in earlier and limit not in _breached(checks)
    ]
    for limit in _breached(checks).keys() - earlier.keys():
        message = f"{checks[limit].message}, but on one load of {_MAX_LOADS} only; the machine may be busy"
        checks[limit] = replace(checks[limit], verdict="inconclusive", message=message)
    values = {measured.name(name): value for name, value in measured.metrics.items()}
    notes += [
        f"{limit.metric} is {figure(values[limit.metric])} by the clock, and keeps {limit} at "
        f"{figure(check.value or 0)} without its waits for other processes"
        for limit, check in checks.items()
        if not timing_limits.is_beyond(check)
        and timing_limits.is_beyond(replace(check, value=values[limit.metric]))
    ]
    return replace(measured, notes=notes), {
        limit: timing_limits.closed(check) for limit, check in checks.items()
    }


def _breached(checks: LimitChecks) -> LimitChecks:
    return {limit: check for limit, check in checks.items() if check.verdict == "breached"}
