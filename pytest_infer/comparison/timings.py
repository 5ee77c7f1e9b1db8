"""Compares a benchmark with the baseline: in pairs with its model, and with its stored values."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_infer.api import profiling
from pytest_infer.api.context import Context
from pytest_infer.api.recorder import Judgement
from pytest_infer.api.settling import TimingPlan
from pytest_infer.backends import registry
from pytest_infer.backends.protocol import Arrays
from pytest_infer.comparison.inputs import InputChange
from pytest_infer.comparison.other_side import baseline_build
from pytest_infer.comparison.paired.sides import PairedBuilds, Sides
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InferError, InputError, Unsupported
from pytest_infer.measure.paired.stalls import Tail, tails_of
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import stored as stored_rules
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.paired import checks as paired_rules
from pytest_infer.verdicts.paired.trial import Trial
from pytest_infer.verdicts.tolerances import explained

_STORED_LOADS = 3
_STALE_GAIN = 0.25
_CODE_IS_NOT_PAIRED = (
    "no paired check was made of this model's code, since a baseline keeps no code, so only a large slowdown "
    "would show. To get one, run with --infer-against=main"
)


def stored(
    context: Context,
    measured: Measurement,
    plan: TimingPlan | None = None,
    change: InputChange | None = None,
) -> Judgement:
    """With a `plan`, a regression must show on fresh loads too. A log or an estimate is judged once."""
    match, result = context.match, context.recorder.result
    if match is None or measured.speed_metric is None:
        return Judgement()
    name = measured.name(measured.speed_metric)
    if match.entry is None and result.source != "emulated":
        return Judgement([match.without_entry(name)])
    if match.entry and result.renamed_from and match.entry.batch != result.batch:
        return Judgement([Check(metric=name, kind="stored", verdict="new")])
    pairs = [check for check in result.checks if (check.metric, check.kind) == (name, "paired")]
    if context.other_case and pairs and pairs[0].verdict != "unjudged" and (not plan or plan.is_paired_alike):
        # The pairs have seen all that the change can do. What slows both sides is not its fault.
        return Judgement()
    judge = partial(
        stored_rules.checks,
        today=result,
        saved=match.entry or Result(id=""),
        tolerances=context.tolerances,
        resized=bool(change and change.same_samples),
    )
    checks = judge(measured)
    if plan and any(check.kind == "paired" and check.verdict == "regressed" for check in result.checks):
        # The case has failed already, so a suspicion is not worth the time that confirming takes.
        checks = [check for check in checks if check.verdict != "regressed"]
    loads = [checks]
    while plan and len(loads) < _STORED_LOADS and any(check.verdict == "regressed" for check in checks):
        loads.append(judge(plan.measure(context.runner.reload())[0]))
        checks = [stored_rules.overall(each) for each in zip(*loads, strict=True)]
    checks = [
        explained(each, [str(change)]) if change and each.verdict == "regressed" else each for each in checks
    ]
    if plan and not (pairs or change) and _is_unchanged(context):
        checks = [replace(each, unchanged=True) if each.verdict == "ok" else each for each in checks]
    # A busy machine leaves a check inconclusive, and that must not fail a build for its new runtime.
    judged = any(check.verdict not in ("unjudged", "new") for check in checks)
    return Judgement(checks, _stale_notes(context, measured, checks), covers_runtime=judged)


def _is_unchanged(context: Context) -> bool:
    """The code of a user's backend may have changed, and nothing would tell."""
    ours, theirs = context.recorder.result, context.entry
    if theirs is None or not ours.model_sha256 or not registry.is_built_in(str(ours.backend)):
        return False
    return all(
        getattr(ours, name) == getattr(theirs, name) for name in ("model_sha256", "options", "runtime")
    )


def paired(
    context: Context, measured: Measurement, batches: Sequence[Arrays], change: InputChange | None
) -> Judgement:
    found = other_side_of(context, measured, batches, resized=bool(change and change.same_samples))
    if isinstance(found, Judgement):
        return found
    runner, entry, (other, own_batches) = context.runner, context.entry, found
    assert entry
    tolerances = paired_rules.tolerance_by_metric(context.tolerances, entry.measurement(measured.prefix))
    trial = Trial(tolerances, _own_tails(runner.engine(), measured, len(batches)))
    if change:
        runner.unload()
    try:
        reusable = measured.net_latencies_ns and not change
        if change and not change.same_samples and _accepts(context, other, batches):
            change = None
        ours, theirs = (change.today, change.saved) if change else (batches, own_batches)
        warm_call_ns = statistics.median(measured.net_latencies_ns) if reusable else 0
        with closing(PairedBuilds(runner, other, ours, theirs, warm_call_ns)) as sides:
            runner.progress(f"timing against {other}")
            while trial.is_open:
                trial.add(sides.pair(trial.calls_wanted))
                runner.progress(paired_rules.progress(trial.typical.interval))
            layers = _slower_layers(context, sides, entry) if trial.typical.verdict == "regressed" else []
    except (InputError, Unsupported) as error:
        return unpaired(context, measured, f"the baseline's model cannot run this case. {error}")
    checks = paired_rules.checks(measured, trial, tolerances, context.tolerances)
    # Pairing stops at the first regression, so the other metrics are left open for lack of pairs.
    if red := next((check for check in checks if check.verdict == "regressed"), None):
        lines = [str(change), *layers] if change else layers
        checks = [
            explained(red, lines) if each is red else each
            for each in checks
            if each.verdict != "inconclusive"
        ]
    return of_pairs(context, measured, checks, sides)


def of_pairs(context: Context, measured: Measurement, checks: Sequence[Check], sides: Sides) -> Judgement:
    """These paired checks, with what a reader should know about their pairs."""
    assert context.entry
    other = sides.builds[1]
    notes = sides.notes + ([_CODE_IS_NOT_PAIRED] if other.is_code and not context.other_case else [])
    if other.environment.python and (changed := differences(sides.other_runtime, context.entry.runtime)):
        notes.append(f"--infer-baseline-python is not the baseline's own runtime: {changed}")
    notes += _stale_notes(context, measured, checks)
    return Judgement(checks, notes, covers_runtime=sides.other_runtime != context.recorder.result.runtime)


def other_side_of(
    context: Context, measured: Measurement, batches: Sequence[Arrays], *, resized: bool = False
) -> tuple[Build, Sequence[Arrays]] | Judgement:
    """The build to pair today's with and its own inputs, or why there is none."""
    entry, revision = context.entry, context.other_case
    if entry is None or entry.measurement(measured.prefix).rate_metric != measured.rate_metric:
        return Judgement()
    if measured.prefix not in entry.timed_on:
        return Judgement()
    if revision and (side := revision.timed(measured.prefix)):
        if revision.is_unchanged(side, batches):
            note = f"not paired: the model, its code, options and inputs are those of {revision.title}"
            names = map(measured.name, measured.speed_metrics)
            return Judgement(
                [Check(metric=name, kind="paired", verdict="ok", unchanged=True) for name in names], [note]
            )
        return revision.build(side), side.batches if revision.same_samples else batches
    other = _kept_side(context, measured, entry, resized=resized)
    return other if isinstance(other, Judgement) else (other, batches)


def _own_tails(engine: LoadedEngine, measured: Measurement, batches: int) -> dict[str, Tail]:
    """A tool that gives only a mean has no tail to judge."""
    if engine.summarises:
        return {}
    return tails_of(measured, 1 if engine.self_timed else batches, partial(engine.time_net, batch=0))


def _kept_side(context: Context, measured: Measurement, entry: Result, *, resized: bool) -> Build | Judgement:
    assert context.baseline
    today, python = context.runner.own_build, context.runner.settings.baseline_python
    path: Path | None = today.path
    if today.is_code:
        if python is None and not resized:
            return Judgement(notes=[_CODE_IS_NOT_PAIRED])
    else:
        # Even if the kept copy is not needed today, damage to it should be found before it is.
        same = entry.model_sha256 == today.sha256
        kept = context.baseline.model(entry.model_sha256, required=not same)
        path = today.path if same else kept
    if path is None:
        return unpaired(context, measured, f"the baseline's model is not in {context.baseline.models}")
    if path == today.path and entry.options == today.spec.options and python is None and not resized:
        return Judgement(notes=["not paired: the model, options and interpreter are the baseline's"])
    return baseline_build(context, today.spec, path, entry.options)


def _accepts(context: Context, build: Build, batches: Sequence[Arrays]) -> bool:
    """False if the model's own shapes refuse today's inputs."""
    with closing(context.runner.load_afresh(build)) as engine:
        try:
            for inputs in batches:
                bind_batch(inputs, engine.info.inputs)
        except InputError:
            return False
    return True


def unpaired(context: Context, measured: Measurement, reason: str) -> Judgement:
    message = f"not paired: {reason}"
    if context.entry and context.entry.batch != context.recorder.result.batch:
        # A new batch size is new, and no worse for an entry that could not stand in for it.
        return Judgement(notes=[message])
    name = measured.name(str(measured.speed_metric))
    return Judgement([Check(metric=name, kind="paired", verdict="unjudged", message=message)])


def _slower_layers(context: Context, sides: PairedBuilds, entry: Result) -> list[str]:
    """Lines on the layers behind a slowdown. Whatever goes wrong here must not hide the slowdown."""
    lines = []
    with suppress(InferError):
        samples = profiling.fewer_samples(sides)
        lines = layer_changes.describe(profiling.changes(sides, samples))
        lines += [f"(profiled at batch {samples}, to save time)"] if lines and samples else []
    fallbacks = context.recorder.result.fallbacks
    if moved := {name: why for name, why in fallbacks.items() if name not in entry.fallbacks}:
        lines.append(f"newly off the device: {listed_fallbacks(moved)}")
    return ["The layers behind it, largest first:", *(f"  {line}" for line in lines)] if lines else []


def _stale_notes(context: Context, measured: Measurement, checks: Sequence[Check]) -> list[str]:
    return [
        "the baseline is stale: this is far faster, so a large slowdown would now pass. "
        "Renew it with --infer-save-baseline"
        for check in (() if context.counterpart else checks)
        if check.metric in map(measured.name, measured.speed_metrics)
        and check.verdict == "improved"
        and abs(math.log1p(check.change or 0)) > math.log1p(_STALE_GAIN)
    ]
