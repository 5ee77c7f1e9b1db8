"""Profiles a build, always apart from any timed section."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.measure.profile import attributed
from pytest_infer.results.layers import Layer, merged


def kernels_of(runner: Runner, build: Build, inputs: Arrays, seconds: float) -> tuple[list[Layer], Arrays]:
    """Profiles a fresh load. Returns the runtime's kernels, and the inputs as the engine took them."""
    runner.progress(f"profiling {build}")
    with closing(runner.load_afresh(build)) as engine:
        inputs = engine.inputs_of_model(bind_batch(inputs, engine.info.inputs))
        return engine.profile(inputs, seconds), inputs


def as_layers(kernels: Sequence[Layer], graph: Path | None, inputs: Arrays) -> list[Layer]:
    """Gives kernels the names and MACs of the layers of their ONNX graph, if there is one."""
    if graph is None:
        return merged(kernels)
    from pytest_infer.models.onnx.layers import read_nodes

    return attributed(kernels, read_nodes(graph, {name: values.shape for name, values in inputs.items()}))
