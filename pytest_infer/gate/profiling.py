"""Profiles builds, always apart from any timed section."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.runner import Build, Rig
from pytest_infer.measure.profile import attributed
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer, merged

_SECONDS = 0.5
# The sides take turns, so that a busy moment cannot pass for a slow layer.
_ROUNDS = 3


def profile(rig: Rig, build: Build, inputs: Arrays) -> list[Layer]:
    kernels, inputs = _kernels(rig, build, inputs, _SECONDS)
    return _named(kernels, build.onnx_file(), inputs)


def changes(rig: Rig, today: Build, other: Build, inputs: Arrays) -> list[layer_changes.LayerChange]:
    rounds = [
        [_kernels(rig, build, inputs, _SECONDS / _ROUNDS) for build in (today, other)] for _ in range(_ROUNDS)
    ]
    new, old = (
        _named(_fastest([kernels for kernels, _ in side]), build.onnx_file(), side[0][1])
        for build, side in zip((today, other), zip(*rounds, strict=True), strict=True)
    )
    return layer_changes.changes(new, old)


def _kernels(rig: Rig, build: Build, inputs: Arrays, seconds: float) -> tuple[list[Layer], Arrays]:
    rig.progress(f"profiling {build}")
    engine = rig.load(build)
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
