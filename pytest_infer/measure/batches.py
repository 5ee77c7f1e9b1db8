"""Chooses the batches that a case is timed or scored on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.examples import batches_in
from pytest_infer.engine import binding
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.dataset_pass import place_of

_TIMED_BATCHES = 8


def timing_batches(runner: Runner, given: object = None) -> list[Arrays]:
    """Those given, else the dataset's first ones, else random floats."""
    engine, size = runner.engine(), runner.spec.batch
    tensors, axes = engine.info.inputs, engine.axes
    if given is not None:
        batches = [binding.bind(inputs, tensors) for inputs in batches_in(given)]
        for inputs in batches:
            binding.require_samples(inputs, axes, size)
        return batches
    if (samples := runner.samples()) is None:
        return [binding.random_inputs(tensors, runner.spec.model.shapes, axes, size)]
    first = samples.batches(timed_indices(len(samples), size), size, as_text=engine.info.takes_text)
    return [binding.bind_samples(batch, tensors, axes) for batch in first]


def timed_indices(samples: int, batch: int) -> range:
    """The positions in a dataset of the samples that are timed."""
    return range(min(samples, batch * max(1, min(_TIMED_BATCHES, samples // batch))))


def scored_batches(runner: Runner) -> Iterator[tuple[str, Arrays]]:
    """The inputs that the case was scored on, each with a clause that names its samples. It loads nothing."""
    engine = runner.own_loads[-1]
    tensors, axes = engine.info.inputs, engine.axes
    if (samples := runner.samples()) is None:
        yield "", binding.random_inputs(tensors, runner.spec.model.shapes, axes, engine.batch)
        return
    indices = samples.subset(runner.settings.samples)
    for batch in samples.batches(indices, engine.batch, as_text=engine.info.takes_text):
        yield place_of(batch), binding.bind_samples(batch, tensors, axes)


def digest_of(arrays: Arrays) -> bytes:
    """A digest of the arrays' names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, values in sorted(arrays.items()):
        digest.update(repr((name, values.dtype, values.shape)).encode())
        digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
    return digest.digest()
