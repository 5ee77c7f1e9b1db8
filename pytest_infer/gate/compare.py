"""`infer.compare()`: times the case against a variant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pytest_infer.engine.spec import Build, CaseSpec, comparable
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate import profiling
from pytest_infer.gate.context import Context
from pytest_infer.gate.pairs import PairedBuilds
from pytest_infer.gate.returns import Comparison, EmulatedComparison
from pytest_infer.measure.batches import timing_batches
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


def compare(
    context: Context, variant: CaseSpec, inputs: object, prefix: str, *, by_layer: bool
) -> Comparison:
    runner, recorder = context.runner, context.recorder
    speedup = prefix + "speedup"
    recorder.require_new([speedup])
    context.engine()
    source = recorder.result.source
    batches = timing_batches(runner, inputs)
    emulated = source == "emulated"
    if not emulated:
        _require_same_source(source, variant, runner.allocator.source(variant.backend))
    runner.unload()
    names = [] if emulated else [speedup, f"{speedup}_low", f"{speedup}_high"]
    limits = [limit for limit in recorder.limits if limit.metric in names]
    changes: list[layer_changes.LayerChange] = []
    with comparable(variant):
        other = runner.build(variant)
        if not emulated:
            _require_whole_timings(context, other)
        with closing(PairedBuilds(runner, other, batches, batches)) as sides:
            seen = _estimate(sides, limits)
            if by_layer and not emulated:
                changes = profiling.changes(sides)
    notes = sides.notes
    if lines := layer_changes.describe(changes):
        notes.append(f"against {variant}: {'; '.join(lines)}")
    doubtful = [limit for limit in limits if limit.metric == speedup and paired.straddles(limit, seen)]
    measured = recorder.add(
        Measurement(prefix=prefix, metrics=paired.speedups(seen), notes=notes),
        {limit: paired.unsettled_speedup(limit, seen) for limit in doubtful},
    )
    return EmulatedComparison(measured.metrics) if emulated else Comparison(measured.metrics, changes)


def _require_same_source(source: str, variant: CaseSpec, other_source: str) -> None:
    if other_source == "emulated":
        raise Unsupported(f"Backend {variant.backend} is emulated, so there is no timing to compare with.")
    if other_source != source:
        raise InputError(
            f"This case's timings are {source} and those of {variant} are {other_source}, so they "
            "cannot be compared. Give compare() a variant on a backend of the same kind."
        )


def _require_whole_timings(context: Context, other: Build) -> None:
    """Only a load shows a simulator, or the layers that an estimate leaves out."""
    result = context.recorder.result
    if result.source != "estimated" and other.spec.backend not in ("qnn", "onnxruntime"):
        return
    with closing(context.runner.load(other)) as engine:
        info = engine.info
    if info.simulated:
        raise Unsupported(
            f"Backend {other.spec.backend} is simulated, so there is no timing to compare with."
        )
    if replace(result, fallbacks={**result.fallbacks, **info.fallbacks}).has_incomplete_estimate:
        raise Unsupported("An estimate leaves out the layers on the CPU, and one side has some.")


def _estimate(sides: PairedBuilds, limits: Sequence[Limit]) -> Interval:
    """Times pairs until the ratio of typical calls is precise and clear of these limits, or time is up."""
    log_ratios = []
    while True:
        pair = sides.pair(_CALLS_A_PAIR)
        log_ratios.append(pair.log_ratio)
        if len(log_ratios) < MIN_PAIRS:
            continue
        seen = Sample.of(log_ratios).fixed()
        sides.runner.progress(f"against {sides.builds[1]}: {paired.progress(seen)}")
        precise = math.log(seen.high / seen.low) <= _PRECISE_WIDTH or seen.pairs >= _PAIRS_FOR_PRECISION
        settled = precise and not any(paired.straddles(limit, seen) for limit in limits)
        if pair.out_of_time or (settled and seen.pairs in _CHECKPOINTS):
            return seen
