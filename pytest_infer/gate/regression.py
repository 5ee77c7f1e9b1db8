"""Compares a case's measurements with its entry in the baseline, and measures again where need be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.baseline import kept_models
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InferError, InputError, Unsupported
from pytest_infer.gate import profiling
from pytest_infer.gate.context import Context
from pytest_infer.gate.pairs import PairedBuilds
from pytest_infer.gate.recorder import Judgement
from pytest_infer.gate.settling import BenchmarkPlan
from pytest_infer.measure.pairing import stall_spacing
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import UNSETTLED, Check, Result
from pytest_infer.verdicts import intervals, match
from pytest_infer.verdicts import paired as paired_rules
from pytest_infer.verdicts import scores as score_rules
from pytest_infer.verdicts import stored as stored_rules
from pytest_infer.verdicts.differences import differences

_STORED_LOADS = 3
_STALE_GAIN = 0.25


def scores(
    context: Context, measured: Measurement, sample_ids: Callable[[], Sequence[str]] = tuple
) -> Judgement:
    if (found := context.match) is None:
        return Judgement()
    names = [measured.name(name) for name, better in measured.better.items() if better != "neither"]
    if found.entry is None:
        return Judgement([found.without_entry(name) for name in names])
    result = context.recorder.result
    return Judgement(
        [score_rules.check(name, result, found.entry, context.tolerances, sample_ids) for name in names]
    )


def stored(context: Context, measured: Measurement, plan: BenchmarkPlan | None = None) -> Judgement:
    """With a `plan`, a regression must show on fresh loads too. A log or an estimate is judged once."""
    found, result = context.match, context.recorder.result
    if found is None or measured.speed_metric is None:
        return Judgement()
    if found.entry is None and result.source != "emulated":
        return Judgement([found.without_entry(measured.name(measured.speed_metric))])
    judge = partial(
        stored_rules.checks, today=result, saved=found.entry or Result(id=""), tolerances=context.tolerances
    )
    checks = judge(measured)
    if plan and any(check.kind == "paired" and check.verdict == "regressed" for check in result.checks):
        # The case has failed already, so a suspicion is not worth the time that confirming takes.
        checks = [check for check in checks if check.verdict != "regressed"]
    loads = [checks]
    while plan and len(loads) < _STORED_LOADS and any(check.verdict == "regressed" for check in checks):
        loads.append(judge(plan.measure(context.runner.reload())[0]))
        checks = [stored_rules.overall(each) for each in zip(*loads, strict=True)]
    # A busy machine leaves a check inconclusive, and that must not fail a build for its new runtime.
    judged = any(check.verdict not in ("unjudged", "new") for check in checks)
    return Judgement(checks, _stale_notes(measured, checks), covers_runtime=judged)


def paired(context: Context, measured: Measurement, batches: Sequence[Arrays]) -> Judgement:
    runner, result = context.runner, context.recorder.result
    entry = context.match.entry if context.match else None
    if entry is None or measured.prefix not in entry.timed_on:
        return Judgement()
    other = _baseline_build(context, measured, entry)
    if isinstance(other, Judgement):
        return other
    spacing, tolerances = 0, paired_rules.tolerance_by_metric(context.tolerances)
    if runner.engine().summarises:
        tolerances = {"qps": tolerances["qps"]}
    elif measured.latencies_ns is not None:
        spacing = stall_spacing(measured.latencies_ns, partial(runner.engine().time_net, batch=0))
    runner.unload()
    sides = PairedBuilds(runner, runner.own_build, other, batches, spacing)
    try:
        findings = intervals.settle(sides.pairs(spare=intervals.MIN_PAIRS), tolerances)
    except (InputError, Unsupported) as error:
        return _unpaired(measured, f"the baseline's model cannot run this case. {error}")
    notes = sides.notes
    if other.environment.python and (changed := differences(sides.other_runtime, entry.runtime)):
        notes.append(f"--infer-baseline-python is not the baseline's own runtime: {changed}")
    checks = [
        paired_rules.check(measured, metric, findings[metric], each) for metric, each in tolerances.items()
    ]
    # Pairing stops at the first regression, so the other metrics are left open for lack of pairs.
    if red := next((check for check in checks if check.verdict == "regressed"), None):
        lines = _slower_layers(context, other, batches[0], entry) if red is checks[0] else []
        explained = replace(red, message="\n  ".join([str(red.message), *lines]))
        checks = [explained if each is red else each for each in checks if each.verdict != "inconclusive"]
    notes += _stale_notes(measured, checks)
    return Judgement(checks, notes, covers_runtime=sides.other_runtime != result.runtime)


def whole_case(context: Context) -> Judgement:
    """The checks that wait for the end of the test: on a new runtime, and on what was not measured."""
    if not context.match or (entry := context.match.entry) is None:
        return Judgement()
    return Judgement([*_unseen_runtime(context, entry), *match.unmeasured(context.recorder.result, entry)])


def _baseline_build(context: Context, measured: Measurement, entry: Result) -> Build | Judgement:
    """The other side of the pairs, or why there is none."""
    assert context.baseline
    today, python = context.runner.own_build, context.runner.settings.baseline_python
    path: Path | None = today.path
    if not is_code(today.path) and entry.model_sha256 != today.sha256:
        path = context.baseline.model_of(entry)
    elif not is_code(today.path):
        # The kept copy is not needed today, but damage to it should be found before it is.
        kept_models.find(context.baseline.models, str(entry.model_sha256))
    elif python is None:
        return Judgement(notes=["a .py model is not kept, so it is paired only with --infer-baseline-python"])
    if path is None:
        return _unpaired(measured, f"the baseline's model is not in {context.baseline.models}")
    if path == today.path and entry.options == today.spec.options and python is None:
        return Judgement(notes=["not paired: the model, options and interpreter are the baseline's"])
    environment = Environment(str(python) if python else None)
    return Build(
        replace(today.spec, options=entry.options), path, environment=environment, owner="the baseline's "
    )


def _unpaired(measured: Measurement, reason: str) -> Judgement:
    message = f"not paired: {reason}"
    return Judgement([Check(metric=measured.name("qps"), kind="paired", verdict="unjudged", message=message)])


def _slower_layers(context: Context, other: Build, inputs: Arrays, entry: Result) -> list[str]:
    """Lines on the layers behind a slowdown. Whatever goes wrong here must not hide the slowdown."""
    lines, runner = [], context.runner
    with suppress(InferError):
        lines = layer_changes.describe(profiling.changes(runner, runner.own_build, other, inputs))
    fallbacks = context.recorder.result.fallbacks
    if moved := {name: why for name, why in fallbacks.items() if name not in entry.fallbacks}:
        lines.append(f"newly off the device: {listed_fallbacks(moved)}")
    return ["The layers behind it, largest first:", *(f"  {line}" for line in lines)] if lines else []


def _stale_notes(measured: Measurement, checks: Sequence[Check]) -> list[str]:
    return [
        "the baseline is stale: this is far faster, so a large slowdown would now pass. "
        "Renew it with --infer-save-baseline"
        for check in checks
        if (check.metric, check.verdict) == (measured.name("qps"), "improved")
        and (check.change or 0) > _STALE_GAIN
    ]


def _unseen_runtime(context: Context, entry: Result) -> list[Check]:
    """Fails a change of runtime that no check could see."""
    result = context.recorder.result
    if result.source in ("imported", "estimated") or not result.runtime:
        return []
    compared = [
        check
        for check in result.checks
        if check.kind != "limit" and check.verdict != "new" and not result.is_emulator_timing(check.metric)
    ]
    timed = result.timed_on.keys() & entry.timed_on.keys()
    judged = context.recorder.runtime_judged if timed else any(c.verdict not in UNSETTLED for c in compared)
    if not compared or judged or not (changed := differences(result.runtime, entry.runtime)):
        return []
    message = (
        f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
        "--infer-baseline-python=PATH, an interpreter with the baseline's runtime, or accept the "
        "change with --infer-save-baseline alone."
    )
    return [Check(metric="runtime", kind="stored", verdict="regressed", message=message)]
