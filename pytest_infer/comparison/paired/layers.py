"""Finds the layers in which two paired builds differ."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.protocol import Arrays
from pytest_infer.comparison.paired.builds import PairedBuilds
from pytest_infer.engine.binding import some_samples
from pytest_infer.measure import profiling
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer, merged

# The sides take turns, so that a busy moment cannot pass for a slow layer.
_ROUNDS, _ROUND_S = 3, 0.02
_MIN_CALLS, _MAX_CALLS = 3, 20
# The layers of a call this long are long enough themselves to be told apart in one call.
_SINGLE_CALL_NS = 300_000_000
# Naming the layer is to cost a fraction of the verdict. A round on fresh loads costs more than the first.
_MIN_BUDGET_S, _BUDGET_SHARE, _FRESH_COST = 0.2, 0.25, 1.5


def changes(
    sides: PairedBuilds, samples: int | None = None, batch: int = 0
) -> list[layer_changes.LayerChange]:
    """Profiles the last pair's engines, and then fresh ones for as long as that is cheap.

    They run the batch at this position. With `samples`, only that many of it are run.
    """
    start_s, budget_s = time.monotonic(), max(_MIN_BUDGET_S, _BUDGET_SHARE * sides.elapsed_s)
    rounds = [[_side_kernels(sides, side, samples, batch) for side in (0, 1)]]
    while len(rounds) < _ROUNDS and not samples:
        if (time.monotonic() - start_s) * (1 + _FRESH_COST / len(rounds)) > budget_s:
            break
        rounds.append([_side_kernels(sides, side, samples, batch) for side in (0, 1)])
    new, old = (
        profiling.as_layers(_fastest([kernels for kernels, _ in side]), build.onnx_file(), side[0][1])
        for build, side in zip(sides.builds, zip(*rounds, strict=True), strict=True)
    )
    return layer_changes.changes(new, old)


def fewer_samples(sides: PairedBuilds, position: int) -> int | None:
    """A quarter of the batch, if calls are slow and both models take a batch of any size."""
    batch = sides.runner.spec.batch
    for side in (0, 1):
        if (warm := sides.warm_engine(side)) is None or warm[1] <= _SINGLE_CALL_NS or not warm[0].info.inputs:
            return None
        inputs, axes = bind_batch(sides.batches[side][position], warm[0].info.inputs), warm[0].axes
        for tensor in warm[0].info.inputs:
            axis, *others = axes.of_input(tensor.name)
            if others or axis is None or not tensor.shape or isinstance(tensor.shape[axis], int):
                return None
            if inputs[tensor.name].shape[axis] != batch:
                return None
    return batch // 4 or None


def _side_kernels(
    sides: PairedBuilds, side: int, samples: int | None, batch: int
) -> tuple[list[Layer], Arrays]:
    build, inputs = sides.builds[side], sides.batches[side][batch]
    if (warm := sides.warm_engine(side)) is None:
        sides.close()
        return profiling.kernels_of(sides.runner, build, inputs, _ROUND_S)
    engine, call_ns = warm
    sides.runner.progress(f"profiling {build}")
    calls = min(_MAX_CALLS, max(_MIN_CALLS, int(_ROUND_S * 1e9 / call_ns)))
    with closing(engine):
        inputs = engine.inputs_of_model(bind_batch(inputs, engine.info.inputs))
        inputs = some_samples(inputs, engine.axes, 0, samples) if samples else inputs
        return engine.profile(inputs, calls=1 if call_ns > _SINGLE_CALL_NS else calls), inputs


def _fastest(profiles: Sequence[Sequence[Layer]]) -> list[Layer]:
    times_ms = [{layer.name: layer.ms for layer in merged(each)} for each in profiles]
    return [
        replace(layer, ms=min(each.get(layer.name, layer.ms) for each in times_ms))
        for layer in merged(profiles[0])
    ]
