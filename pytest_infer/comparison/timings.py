"""Compares a benchmark or a generation with the baseline: in pairs, by stored values, and by resources."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from pytest_infer.backends import registry
from pytest_infer.comparison import energy, fallback, resources
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.inputs import InputChange, input_change, on_saved_samples
from pytest_infer.comparison.methods import method_change
from pytest_infer.comparison.paired import check as paired
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.models.server_url import is_loopback, is_url
from pytest_infer.results.measurement import Timings
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.energy import ENERGY
from pytest_infer.verdicts.tolerances import explained

_STORED_LOADS = 3
_STALE_GAIN = 0.25
_STALE = (
    "the baseline is stale: this is far faster, so a large slowdown would now pass. "
    "Renew it with --infer-save-baseline"
)


def judge(case: ComparedCase, measured: Timings, plan: TimingPlan) -> Judgement:
    """Judges timings that `plan` can take again, so that a regression must show on fresh loads too."""
    # The tails need the engine that has just been timed, and running another revision unloads it.
    tails = cache(lambda: paired.own_tails(case.runner, measured, plan) if case.runner.is_loaded else {})
    return case.judged(partial(_judge, measured=measured, plan=plan, tails=tails))


def _judge(
    case: ComparedCase, measured: Timings, plan: TimingPlan, tails: Callable[[], paired.Tails]
) -> Judgement:
    entry, saved = case.entry, case.saved_timings(measured.label)
    if entry is None or saved is None:
        return judge_once(case, measured)
    inputs, remarks = input_change(case, measured, saved, plan), Judgement()
    if change := method_change(case, (measured, saved), (case.result.timed_model, entry.timed_model)):
        if change.is_same_model and not (inputs and inputs.same_samples):
            return (
                Judgement([stored.new(measured.name(name)) for name in measured.speed_metrics])
                + change.renewed
            )
        if build := change.present_build(case):
            return change.measured_again + paired.against(case, measured, plan, inputs, build, tails())
        remarks = change.as_it_is
    found = _paired(case, measured, plan, inputs, tails)
    # Stored values mean something only on the samples that gave them.
    if (alike := on_saved_samples(case, measured, plan)) is not plan and measured.timed_on != saved.timed_on:
        measured = replace(alike.measure(case.runner.reload()), timed_data=saved.timed_data)
    found += _stored(case, measured, alike, inputs, found.checks)
    found += resources.judge(case, measured, alike, inputs)
    found += _energy(case, measured, plan, has_failed=any(check.fails for check in found.checks))
    return remarks + found + _stale(case, measured, found.checks)


def _paired(
    case: ComparedCase,
    measured: Timings,
    plan: TimingPlan,
    inputs: InputChange | None,
    tails: Callable[[], paired.Tails],
) -> Judgement:
    """The paired check. Where a saved baseline lacks the code or the model, its commit stands in."""
    own, saved = case.runner.own_build, case.saved_timings(measured.label)

    def at_commit(other: ComparedCase) -> Judgement:
        if (timed := other.saved_timings(measured.label)) is None:
            return Judgement()
        return paired.judge(other, measured, plan, input_change(other, measured, timed, plan), tails)

    remarks = Judgement()
    if (
        saved
        and saved.commit
        # A server on another machine is the same for every commit.
        and not (is_url(own.path) and not is_loopback(own.path))
        and (
            own.has_code or (case.entry and case.entry.pipeline) or not paired.has_model(case, measured, plan)
        )
    ):
        tails()
        if (remarks := fallback.at_its_commit(case, saved, at_commit)).checks:
            return remarks
    return remarks + paired.judge(case, measured, plan, inputs, tails)


def _energy(case: ComparedCase, measured: Timings, plan: TimingPlan, *, has_failed: bool) -> Judgement:
    """A slower model has failed already, so its energy is not worth the time."""
    saved = case.saved_timings(measured.label)
    if has_failed or ENERGY not in measured.metrics or saved is None:
        return Judgement()
    judge = partial(energy.judge, measured=measured, plan=plan)
    if saved.commit and case.runner.own_build.has_code:
        at_commit = fallback.at_its_commit(case, saved, judge)
        if at_commit.checks:
            return at_commit
    return judge(case)


def judge_once(case: ComparedCase, measured: Timings) -> Judgement:
    """Judges timings that cannot be taken again: those of a log, an estimate or an emulator."""
    found = _stored(case, measured, None, None, ())
    return found + _stale(case, measured, found.checks)


def _stored(
    case: ComparedCase,
    measured: Timings,
    plan: TimingPlan | None,
    inputs: InputChange | None,
    of_pairs: Sequence[Check],
) -> Judgement:
    """The stored check. `of_pairs` are the paired checks of the same timings."""
    match, result = case.baseline.match(), case.result
    if match is None or measured.speed_metric is None:
        return Judgement()
    name = measured.name(measured.speed_metric)
    if match.entry is None and result.source != "emulated":
        return Judgement([match.without_entry(name)])
    if match.entry and result.renamed_from and match.entry.batch != result.batch:
        return Judgement([stored.new(name)])
    pairs = [check for check in of_pairs if check.metric == name]
    was_paired = bool(pairs and pairs[0].verdict != "unjudged")
    # Pairs see what the change does, and what slows both sides is not its fault. Under load they see no tail.
    only_tail = was_paired and not case.baseline.is_stored
    if only_tail and not (plan and plan.traffic):
        return Judgement()

    def judged(timings: Timings) -> list[Check]:
        resized = bool(inputs and inputs.same_samples)
        found = stored.checks(timings, result, match.entry or Result(id=""), case.tolerances, resized=resized)
        # The search for a capacity is what sees its tail.
        tails = [timings.name("qps" if timings.operation == "capacity" else "p99_ms")]
        return [check for check in found if check.metric in tails or not only_tail]

    checks = judged(measured)
    if plan and any(c.kind == "paired" and c.verdict == "regressed" for c in (*result.checks, *of_pairs)):
        # The case has failed already, so a suspicion is not worth the time that confirming takes.
        checks = [check for check in checks if check.verdict != "regressed"]
    loads = [checks]
    while plan and len(loads) < _STORED_LOADS and any(check.verdict == "regressed" for check in checks):
        loads.append(judged(plan.measure(case.runner.reload())))
        checks = [stored.overall(each) for each in zip(*loads, strict=True)]
    is_throttled = measured.raw.has_fallen or "throttled" in measured.metrics
    if is_throttled and (_is_same_setup(case) or (was_paired and not _has_new_runtime(case))):
        checks = [_of_a_throttled_device(each) if each.verdict == "regressed" else each for each in checks]
    if inputs:
        checks = [explained(each, [str(inputs)]) if each.verdict == "regressed" else each for each in checks]
    elif plan and not pairs and _is_same_setup(case):
        checks = [replace(each, unchanged=True) if each.verdict == "ok" else each for each in checks]
    # A busy machine leaves a check inconclusive, and that must not fail a build for its new runtime.
    return Judgement(checks, covers_runtime=any(check.verdict not in ("unjudged", "new") for check in checks))


def _has_new_runtime(case: ComparedCase) -> bool:
    return case.entry is not None and case.entry.runtime != case.result.runtime


def _of_a_throttled_device(check: Check) -> Check:
    message = f"{check.metric} is worse than its stored value because the device throttled"
    return replace(check, verdict="inconclusive", message=message, passing=None)


def _is_same_setup(case: ComparedCase) -> bool:
    """True if the model, options and runtime are the baseline's, and the backend is a built-in one."""
    ours, theirs = case.result, case.entry
    # The code of a user's backend may have changed, and nothing would tell.
    if (
        theirs is None
        or not ours.model_sha256
        or ours.pipeline
        or not registry.is_built_in(str(ours.backend))
    ):
        return False
    return all(
        getattr(ours, name) == getattr(theirs, name) for name in ("model_sha256", "options", "runtime")
    )


def _stale(case: ComparedCase, measured: Timings, checks: Sequence[Check]) -> Judgement:
    """A note, if the candidate is far faster than a baseline that will judge later changes too."""
    speeds = [check for check in checks if check.metric in map(measured.name, measured.speed_metrics)]
    gains = (abs(math.log1p(check.change or 0)) for check in speeds if check.verdict == "improved")
    is_stale = case.baseline.is_stored and any(gain > math.log1p(_STALE_GAIN) for gain in gains)
    return Judgement(notes=[_STALE] if is_stale else [])
