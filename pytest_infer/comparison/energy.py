"""Holds a benchmark's energy against the baseline's, by measuring both sides in turn."""

from __future__ import annotations

import statistics
from contextlib import closing
from dataclasses import replace

from pytest_infer.backends.fitting import bind_batch
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.measure.batches import TimedInputs
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.results.measurement import Timings
from pytest_infer.verdicts import energy
from pytest_infer.verdicts.energy import ENERGY


def judge(case: ComparedCase, measured: Timings, plan: TimingPlan) -> Judgement:
    """A sensor is too slow for the short turns of a pair, so each turn is a whole benchmark."""
    saved, runner = case.saved_timings(measured.label), case.runner
    if saved is None or not isinstance(plan, BenchmarkPlan):
        return Judgement()
    if case.baseline.is_unchanged(measured.label, plan.batches) and not case.baseline.is_stored:
        return Judgement()
    # Saved code would be the candidate's own, and an unchanged model can differ only by its runtime.
    is_own = case.baseline.is_stored and (
        runner.own_build.has_code or case.baseline.is_unchanged(measured.label, plan.batches)
    )
    other = None if is_own else case.baseline.build_for(measured.label)
    assert case.entry
    is_alike = (case.entry.machine, saved.timed_on) == (case.result.machine, measured.timed_on)
    if other is None and not (ENERGY in saved.metrics and is_alike):
        return Judgement()

    def energy_of(build: Build) -> float | None:
        runner.unload()
        with closing(runner.load_afresh(build)) as engine:
            own = plan
            if build is other and (given := case.baseline.inputs_for(measured.label)):
                own = replace(plan, inputs=TimedInputs.of([bind_batch(x, engine.info.inputs) for x in given]))
            return own.measure(engine).metrics.get(ENERGY)

    ours, theirs = [measured.metrics[ENERGY]], list[float]()
    name = measured.name(ENERGY)
    try:
        while (value := energy_of(other) if other else saved.metrics[ENERGY]) is not None:
            theirs.append(value)
            check = energy.check(name, ours, theirs, case.tolerances, is_paired=other is not None)
            if check.verdict != "inconclusive" or len(ours) >= energy.ROUNDS:
                return Judgement([check])
            runner.progress(f"measuring energy again, after {statistics.median(ours):.3g} mJ")
            if (value := energy_of(runner.own_build)) is None:
                break
            ours.append(value)
    except (InputError, Unsupported):
        # The paired check has said why the baseline's model cannot run.
        return Judgement()
    return Judgement([energy.unread(name)])
