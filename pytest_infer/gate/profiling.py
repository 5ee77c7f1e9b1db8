"""Profiles builds, always apart from any timed section."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate.context import Context
from pytest_infer.gate.returns import Profile
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.profile import attributed
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer, merged
from pytest_infer.results.measurement import Measurement

_SECONDS = 0.5
# The sides take turns, so that a busy moment cannot pass for a slow layer.
_ROUNDS = 3


def profile(context: Context, given: object) -> Profile:
    """`infer.profile()` of the case itself."""
    runner, recorder = context.runner, context.recorder
    context.engine()
    inputs = timing_batches(runner, given)[0]
    runner.unload()
    try:
        kernels, inputs = _kernels(runner, runner.own_build, inputs, _SECONDS)
    except Unsupported as error:
        if unmeasured := [each for each in recorder.limits if each.metric not in recorder.result.metrics]:
            raise InputError(
                f"{error} Skipping here would leave {unmeasured[0]} unchecked. Call profile() after "
                "measuring, or in a test of its own."
            ) from None
        raise
    return Profile(
        recorder.add(Measurement(layers=_named(kernels, runner.own_build.onnx_file(), inputs))).layers
    )


def changes(
    runner: Runner, today: tuple[Build, Arrays], other: tuple[Build, Arrays]
) -> list[layer_changes.LayerChange]:
    rounds = [
        [_kernels(runner, build, inputs, _SECONDS / _ROUNDS) for build, inputs in (today, other)]
        for _ in range(_ROUNDS)
    ]
    new, old = (
        _named(_fastest([kernels for kernels, _ in side]), build.onnx_file(), side[0][1])
        for (build, _), side in zip((today, other), zip(*rounds, strict=True), strict=True)
    )
    return layer_changes.changes(new, old)


def _kernels(runner: Runner, build: Build, inputs: Arrays, seconds: float) -> tuple[list[Layer], Arrays]:
    runner.progress(f"profiling {build}")
    engine = runner.load_afresh(build)
    try:
        inputs = bind_batch(inputs, engine.info.inputs)
        return engine.profile(inputs, seconds), inputs
    finally:
        engine.close()


def _fastest(profiles: Sequence[Sequence[Layer]]) -> list[Layer]:
    times_ms = [{layer.name: layer.ms for layer in merged(each)} for each in profiles]
    return [
        replace(layer, ms=min(each.get(layer.name, layer.ms) for each in times_ms))
        for layer in merged(profiles[0])
    ]


def _named(kernels: Sequence[Layer], graph: Path | None, inputs: Arrays) -> list[Layer]:
    if graph is None:
        return merged(kernels)
    from pytest_infer.models.onnx.layers import read_nodes

    return attributed(kernels, read_nodes(graph, {name: values.shape for name, values in inputs.items()}))
