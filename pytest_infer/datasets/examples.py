"""The example inputs that a PyTorch model is exported with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.datasets.collate import as_inputs
from pytest_infer.datasets.samples import Samples
from pytest_infer.models.batch_axes import BatchAxes

_Arrays = dict[str, NDArray[Any]]

# Preprocessing a whole dataset only to learn its shapes would cost more than the export.
_SCATTERED_SAMPLES, _FIRST_SAMPLES = 128, 16


def for_export(
    samples: Samples | None, given: object, shapes: Mapping[str, tuple[int, ...]], axes: BatchAxes
) -> tuple[_Arrays, dict[str, list[int]]]:
    """A batch of the largest sample, and each input's dynamic axes: the batch, and those whose size varies.

    The batch has two samples, since PyTorch takes an axis of size 1 for a fixed one.
    """
    largest, dynamic = _largest(chain(_from_dataset(samples, axes), _from_inputs(given, axes)))
    if not largest:
        sized = {name: np.ones((1, *shape), np.float32) for name, shape in shapes.items()}
        largest, dynamic = _largest([_arranged(sized, axes)])
    for name, values in largest.items():
        if (axis := axes.of_input(name, values.ndim)[0]) is not None and values.shape[axis] == 1:
            largest[name] = values.repeat(2, axis=axis)
            dynamic[name].add(axis)
    return largest, {name: sorted(found) for name, found in dynamic.items()}


def batches_in(given: Any) -> list[Any]:
    """`inputs=` is one batch, or a list of dicts."""
    is_several = isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)
    return list(given) if is_several else [given]


def _from_dataset(samples: Samples | None, axes: BatchAxes) -> Iterator[_Arrays]:
    """Batches of one sample."""
    if samples is not None:
        indices = {*samples.subset(_SCATTERED_SAMPLES), *range(min(_FIRST_SAMPLES, len(samples)))}
        for batch in samples.batches(sorted(indices), 1):
            yield _arranged(_named(batch.inputs), axes) if batch.stacked else _named(batch.inputs)


def _arranged(stacked: _Arrays, axes: BatchAxes) -> _Arrays:
    return {
        name: each[0, ...]
        if (axis := axes.of_input(name, each.ndim)[0]) is None
        else np.moveaxis(each, 0, axis)
        for name, each in stacked.items()
    }


def _from_inputs(given: object, axes: BatchAxes) -> Iterator[_Arrays]:
    """The first sample of each batch in `inputs=`."""
    for batch in batches_in(given) if given is not None else ():
        arrays = _named(as_inputs(batch, "inputs="))
        found = {name: axes.of_input(name, each.ndim)[0] for name, each in arrays.items()}
        sizes = {name: arrays[name].shape[axis] for name, axis in found.items() if axis is not None}
        batched = {name for name, size in sizes.items() if size == next(iter(sizes.values()))}
        yield {
            name: each.take([0], found[name]) if name in batched else each for name, each in arrays.items()
        }


def _largest(candidates: Iterable[_Arrays]) -> tuple[_Arrays, dict[str, set[int]]]:
    """The candidate with the most values, and the axes whose sizes vary."""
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
    return largest, axes


def _named(inputs: Any) -> _Arrays:
    return dict(inputs) if isinstance(inputs, Mapping) else {"input": inputs}


def _ranks(arrays: _Arrays) -> dict[str, int]:
    return {name: values.ndim for name, values in arrays.items()}
