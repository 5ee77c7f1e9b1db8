"""The example inputs that a PyTorch model is exported with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.datasets.collate import as_inputs
from pytest_infer.datasets.samples import Samples

_Arrays = dict[str, NDArray[Any]]

# Preprocessing a whole dataset only to learn its shapes would cost more than the export.
_SCATTERED_SAMPLES, _FIRST_SAMPLES = 128, 16


def from_dataset(samples: Samples) -> Iterator[_Arrays]:
    """Batches of one sample."""
    indices = {*samples.subset(_SCATTERED_SAMPLES), *range(min(_FIRST_SAMPLES, len(samples)))}
    return (_named(batch.inputs) for batch in samples.batches(sorted(indices), 1))


def from_inputs(given: object) -> Iterator[_Arrays]:
    """The first sample of each batch in `inputs=`."""
    is_several = isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)
    for batch in given if is_several else [given]:  # type: ignore[attr-defined]
        arrays = _named(as_inputs(batch, "inputs="))
        size = next((values.shape[:1] for values in arrays.values() if values.ndim), None)
        yield {name: each[:1] if each.shape[:1] == size else each for name, each in arrays.items()}


def from_shapes(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[_Arrays]:
    if shapes:
        yield {name: np.ones((1, *shape), np.float32) for name, shape in shapes.items()}


def choose(candidates: Iterable[_Arrays]) -> tuple[_Arrays, dict[str, list[int]]]:
    """A batch of the largest sample, and each input's dynamic axes: the batch, and those whose size varies.

    The batch has two samples, since PyTorch takes an axis of size 1 for a fixed one.
    """
    largest: _Arrays = {}
    axes: dict[str, set[int]] = {}
    for each in candidates:
        if len(each) == len(largest) == 1:
            each = dict(zip(largest, each.values(), strict=True))
        if largest and _ranks(each) != _ranks(largest):
            continue
        for name, values in each.items():
            sizes = zip(values.shape, largest.get(name, values).shape, strict=True)
            axes.setdefault(name, set()).update(axis for axis, (a, b) in enumerate(sizes) if a != b)
        largest = max(largest, each, key=lambda arrays: sum(values.size for values in arrays.values()))
    for name, values in largest.items():
        if values.shape[:1] == (1,):
            largest[name] = values.repeat(2, axis=0)
            axes[name].add(0)
    return largest, {name: sorted(found) for name, found in axes.items()}


def _named(inputs: Any) -> _Arrays:
    return dict(inputs) if isinstance(inputs, Mapping) else {"input": inputs}


def _ranks(arrays: _Arrays) -> dict[str, int]:
    return {name: values.ndim for name, values in arrays.items()}
