"""`infer.compare()`: times the case against a variant."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from pytest_infer.api.context import Context
from pytest_infer.api.returns import Comparison, EmulatedComparison
from pytest_infer.backends import registry
from pytest_infer.comparison.paired import layers
from pytest_infer.comparison.paired.builds import PairedBuilds
from pytest_infer.datasets.sources.base import is_chat
from pytest_infer.engine.spec import Build, CaseSpec, comparable
from pytest_infer.errors import InputError, NeedsDevice, Unsupported
from pytest_infer.measure.batches import DESCRIBED_BATCHES, timed_inputs
from pytest_infer.measure.generation_plan import IN_BURSTS
from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.measure.prompts import DEFAULT_TOKENS, Prompts, choose_prompts
from pytest_infer.results import layer_changes
from pytest_infer.results.measurement import Measurement
from pytest_infer.verdicts.limits import Limit
from pytest_infer.verdicts.paired import checks as paired
from pytest_infer.verdicts.paired.intervals import Interval, Sample
from pytest_infer.verdicts.paired.typical import MIN_PAIRS

_PRECISE_WIDTH = math.log(1.05)
_PAIRS_FOR_PRECISION = 24
_CALLS_A_PAIR = 20
# Each look at a fixed interval risks a false verdict, so it decides only at these counts of pairs.
_CHECKPOINTS = (6, 12, 24, 48, 96, 192, 384)
# What comes before "speedup" in the name of each part's metric. A call has only the whole.
_PARTS = {WHOLE: "", "ttft": "ttft_", "tpot": "tpot_"}


def compare(
    context: Context,
    variant: CaseSpec,
    inputs: object,
    label: str,
    *,
    by_layer: bool,
    max_tokens: int | None = None,
) -> Comparison:
    runner, recorder = context.runner, context.recorder
    prefix = f"{label}_" if label else ""
    recorder.require_new([prefix + "speedup"])
    prompts = _prompts(context, inputs, max_tokens)
    if prompts and by_layer:
        raise InputError("compare(layers=True) profiles calls, and this compares generations. Leave it out.")
    source = recorder.result.source
    batches = (
        []
        if prompts
        else timed_inputs(runner, inputs).batches[: DESCRIBED_BATCHES if inputs is None else None]
    )
    emulated = source == "emulated"
    if not emulated:
        _require_same_source(source, variant, runner.allocator.source(variant.backend))
    runner.unload()
    limits = {} if emulated else _limits_by_part(recorder.limits, prefix)
    with comparable(variant):
        other = runner.build(variant)
        if not emulated:
            _require_whole_timings(context, other)
        if prompts:
            sides = PairedBuilds.on_prompts(runner, other, prompts)
        else:
            sides = PairedBuilds.on_batches(runner, other, (batches, batches))
        with closing(sides):
            seen = _estimate(sides, limits)
            changes = layers.changes(sides) if by_layer and not emulated else []
    notes = sides.notes
    if sides.in_bursts:
        seen.pop("tpot", None)
        notes.append(IN_BURSTS)
    if lines := layer_changes.describe(changes):
        notes.append(f"against {variant}: {'; '.join(lines)}")
    metrics = {
        _PARTS[part] + name: value
        for part in _PARTS
        if part in seen
        for name, value in paired.speedups(seen[part]).items()
    }
    doubtful = {
        limit: paired.unsettled_speedup(limit, seen[part])
        for limit, part in _straddled(limits, seen).items()
        if limit.metric.endswith("speedup")
    }
    measured = recorder.add(
        Measurement(operation="compare", label=label, metrics=metrics, notes=notes), doubtful
    )
    if prompts:
        context.precision.generated(prompts)
    context.precision.ran(batches)
    return EmulatedComparison(measured.metrics) if emulated else Comparison(measured.metrics, changes)


def _prompts(context: Context, inputs: object, max_tokens: int | None) -> Prompts | None:
    """What to generate, or None if calls are to be timed."""
    engine, last = context.engine(), next(reversed(context.generations), None)
    are_texts = isinstance(inputs, str) or (
        isinstance(inputs, list | tuple)
        and (is_chat(inputs) or all(isinstance(each, str) or is_chat(each) for each in inputs))
    )
    if max_tokens is None and not (engine.generates and (inputs is None or are_texts)):
        return None
    max_tokens = max_tokens or (last.max_tokens if last else DEFAULT_TOKENS)
    if last and inputs is None:
        return replace(last, max_tokens=max_tokens)
    return choose_prompts(context.runner, inputs, max_tokens, last.streams if last else 1)


def _limits_by_part(limits: Sequence[Limit], prefix: str) -> dict[Limit, str]:
    return {
        limit: part
        for limit in limits
        for part, start in _PARTS.items()
        if limit.metric in (f"{prefix}{start}speedup{end}" for end in ("", "_low", "_high"))
    }


def _straddled(limits: Mapping[Limit, str], seen: Mapping[str, Interval]) -> dict[Limit, str]:
    return {
        limit: part for limit, part in limits.items() if part in seen and paired.straddles(limit, seen[part])
    }


def _require_same_source(source: str, variant: CaseSpec, other_source: str) -> None:
    if other_source == "emulated":
        raise NeedsDevice(f"Backend {variant.backend} is emulated, so there is no timing to compare with.")
    if other_source != source:
        raise InputError(
            f"This case's timings are {source} and those of {variant} are {other_source}, so they "
            "cannot be compared. Give compare() a variant on a backend of the same kind."
        )


def _require_whole_timings(context: Context, other: Build) -> None:
    """Only a load shows a simulator, or the layers that an estimate leaves out."""
    result = context.recorder.result
    if result.source != "estimated" and not registry.info(other.spec.backend).simulator:
        return
    with closing(context.runner.load(other)) as engine:
        info = engine.info
    if info.simulated:
        raise Unsupported(
            f"Backend {other.spec.backend} is simulated, so there is no timing to compare with."
        )
    if replace(result, fallbacks={**result.fallbacks, **info.fallbacks}).has_incomplete_estimate:
        raise Unsupported("An estimate leaves out the layers on the CPU, and one side has some.")


def _estimate(sides: PairedBuilds, limits: Mapping[Limit, str]) -> dict[str, Interval]:
    """Times pairs until each part's ratio is precise and clear of its limits, or time is up."""
    pairs: list[Mapping[str, Pair]] = []
    while True:
        pairs.append(sides.pair(_CALLS_A_PAIR))
        if len(pairs) < MIN_PAIRS:
            continue
        seen = {part: Sample.of([each[part].log_ratio for each in pairs]).fixed() for part in pairs[0]}
        sides.runner.progress(f"against {sides.builds[1]}: {paired.progress(seen[WHOLE])}")
        widest = max(math.log(each.high / each.low) for each in seen.values())
        settled = (widest <= _PRECISE_WIDTH or len(pairs) >= _PAIRS_FOR_PRECISION) and not _straddled(
            limits, seen
        )
        if pairs[-1][WHOLE].out_of_time or (settled and len(pairs) in _CHECKPOINTS):
            return seen
