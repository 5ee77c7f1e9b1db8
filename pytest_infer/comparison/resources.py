"""Compares a benchmark's resources with the baseline's, and confirms a growth on fresh loads."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import partial

from pytest_infer.api.context import Context
from pytest_infer.api.recorder import Judgement
from pytest_infer.api.settling import TimingPlan
from pytest_infer.comparison.inputs import InputChange
from pytest_infer.results.measurement import Measurement
from pytest_infer.verdicts import resources
from pytest_infer.verdicts.resources import GROWTH, PEAK

# Whether each further load gets a new process. A process that has loaded before has its imports done, as the
# baseline's may have had. A new one holds nothing that earlier cases left behind.
_NEW_PROCESS = (False, True, False)


def judge(context: Context, measured: Measurement, plan: TimingPlan, change: InputChange | None) -> Judgement:
    runner, entry = context.runner, context.entry
    if entry is None:
        return Judgement()
    saved = entry.measurement(measured.prefix)
    same_inputs = change.same_samples if change else saved.timed_data in (measured.timed_data, None)
    same_inputs |= bool(context.other_case and context.other_case.same_samples)
    if change and not same_inputs:
        # Other data in other shapes needs other memory, by an amount that nothing here can tell.
        return Judgement()
    judged = partial(
        resources.checks,
        today=context.recorder.result,
        saved=entry,
        tolerances=context.tolerances,
        other_inputs_mb=None if same_inputs else plan.inputs_mb,
    )
    loads = [measured]
    for new_process in _NEW_PROCESS:
        if not (suspects := [check.metric for check in judged(loads) if check.verdict == "regressed"]):
            break
        runner.unload()
        with closing(runner.load(runner.own_build, new_process=new_process)) as engine:
            again = plan.measure(engine)[0]
            if measured.name(GROWTH) in suspects:
                # A cache that fills stops growing, and a leak goes on, so the growth is that of a second
                # round.
                again = _with_later_growth(again, plan.measure(engine)[0])
        loads.append(again)
    return Judgement(judged(loads))


def _with_later_growth(first: Measurement, later: Measurement) -> Measurement:
    scale = resources.calls_in(first.metrics) / resources.calls_in(later.metrics)
    growth_mb = min(first.metrics[GROWTH], later.metrics[GROWTH] * scale)
    # The peak is judged less the growth, and that difference must stay as it was.
    peak_mb = first.metrics[PEAK] - first.metrics[GROWTH] + growth_mb
    return replace(first, metrics={**first.metrics, GROWTH: growth_mb, PEAK: peak_mb})
