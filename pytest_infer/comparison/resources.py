"""Compares a benchmark's resources with the baseline's, and confirms a growth on fresh loads."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import partial

from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.inputs import InputChange
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.results.measurement import Timings
from pytest_infer.verdicts import resources
from pytest_infer.verdicts.resources import GROWTH, PEAK

# Whether each further load gets a new process. A process that has loaded before has its imports done, as the
# baseline's may have had. A new one holds nothing that earlier cases left behind.
_NEW_PROCESS = (False, True, False)


def judge(case: ComparedCase, measured: Timings, plan: TimingPlan, change: InputChange | None) -> Judgement:
    runner, entry, saved = case.runner, case.entry, case.saved_timings(measured.label)
    if entry is None or saved is None:
        return Judgement()
    if measured.operation == "generate" and saved.timed_on != measured.timed_on:
        # Other prompts, or more tokens, need other memory, by an amount that nothing here can tell.
        return Judgement()
    same_inputs = change.same_samples if change else saved.timed_data in (measured.timed_data, None)
    same_inputs |= case.baseline.same_samples
    if change and not same_inputs:
        # Other data in other shapes needs other memory, by an amount that nothing here can tell.
        return Judgement()
    judged = partial(
        resources.checks,
        candidate=case.result,
        saved=entry,
        tolerances=case.tolerances,
        other_inputs_mb=None if same_inputs else plan.inputs_mb,
    )
    loads = [measured]
    for new_process in _NEW_PROCESS:
        if not (suspects := [check.metric for check in judged(loads) if check.verdict == "regressed"]):
            break
        runner.unload()
        with closing(runner.load(runner.own_build, new_process=new_process)) as engine:
            again = plan.measure(engine)
            if measured.name(GROWTH) in suspects:
                # A cache that fills stops growing, and a leak goes on, so a second round shows which it is.
                again = _with_later_growth(again, plan.measure(engine))
        loads.append(again)
    return Judgement(judged(loads))


def _with_later_growth(first: Timings, later: Timings) -> Timings:
    scale = resources.calls_in(first.metrics) / resources.calls_in(later.metrics)
    growth_mb = min(first.metrics[GROWTH], later.metrics[GROWTH] * scale)
    # The peak is judged less the growth, and that difference must stay as it was.
    peak_mb = first.metrics[PEAK] - first.metrics[GROWTH] + growth_mb
    return replace(first, metrics={**first.metrics, GROWTH: growth_mb, PEAK: peak_mb})
