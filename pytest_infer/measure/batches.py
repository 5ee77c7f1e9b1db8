"""Chooses the batches that a benchmark is timed on."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine import binding
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError

_TIMED_BATCHES = 8


def timing_batches(runner: Runner, given: object = None) -> list[Arrays]:
    """Those given, else the dataset's first ones, else random floats."""
    tensors, size = runner.engine().info.inputs, runner.spec.batch
    if given is not None:
        if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
            given = [given]
        batches = [binding.bind(inputs, tensors) for inputs in given]
        for inputs in batches:
            leading = [len(values) for values in inputs.values() if values.ndim]
            if leading and size not in leading:
                raise InputError(
                    f"inputs= holds {leading[0]} samples, and this case's batch size is {size}, so its "
                    "QPS would be wrong. Size them by the infer_batch fixture, or set batches=."
                )
        return batches
    if (samples := runner.samples()) is None:
        return [binding.random_inputs(tensors, runner.spec.model.shapes, size)]
    first = samples.batches(timed_indices(len(samples), size), size)
    return [binding.bind_batch(batch.inputs, tensors) for batch in first]


def timed_indices(samples: int, batch: int) -> range:
    """The positions in a dataset of the samples that are timed."""
    return range(min(samples, batch * max(1, min(_TIMED_BATCHES, samples // batch))))
