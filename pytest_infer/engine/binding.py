"""Arranges samples into a model's inputs, by their batch axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.fitting import bind, bind_batch, described_tensor, expects, fits
from pytest_infer.backends.protocol import Arrays, Tensor
from pytest_infer.datasets.samples import Batch
from pytest_infer.engine import dummy_inputs
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models.batch_axes import ADVICE, Axis, BatchAxes, described

Shapes = Mapping[str, Sequence[int]]


def sized(tensors: Sequence[Tensor] | None, shapes: Shapes, axes: BatchAxes) -> Sequence[Tensor] | None:
    """The inputs, with the dynamic axes that `Model(shapes=)` fills."""
    if tensors is None:
        return None
    for name in shapes.keys() - {tensor.name for tensor in tensors}:
        raise InputError(f"Model(shapes=) names {name!r}, which is no input. {expects(tensors)}")
    filled = []
    for tensor in tensors:
        if tensor.name in shapes:
            sample, declared = shapes[tensor.name], tensor.shape or ()
            wholes = (_with_batch(sample, axis, declared) for axis in axes.of_input(tensor.name))
            if (shape := next((each for each in wholes if fits(each, tensor.shape)), None)) is None:
                raise InputError(
                    f"Model(shapes=) gives {tensor.name!r} the shape {tuple(sample)}, which "
                    f"is not that of one sample, without the batch axis. {expects(tensors)}"
                )
            tensor = replace(tensor, shape=shape)
        filled.append(tensor)
    return filled


def _with_batch(
    sample: Sequence[int], axis: Axis, declared: Sequence[int | str | None]
) -> list[int | str | None]:
    if axis is None:
        return list(sample)
    return [*sample[:axis], declared[axis] if axis < len(declared) else None, *sample[axis:]]


def require_batch(tensors: Sequence[Tensor] | None, axes: BatchAxes, batch: int, model: str) -> None:
    if axes.is_unbatched and batch != 1:
        raise Unsupported(
            f"{model} has no batch axis, so a call is one sample, and it cannot run at {batch}. "
            "Use batches=[1], or if it does have one, say where with Model(batch_axis=)."
        )
    sizes = [
        tensor.shape[axis]
        for tensor in tensors or ()
        if tensor.shape and (axis := axes.of_input(tensor.name, len(tensor.shape))[0]) is not None
    ]
    if sizes and not axes.question and all(isinstance(size, int) and size != batch for size in sizes):
        doubt = " If that axis is not the batch, say which is with Model(batch_axis=)." * (sizes[0] != 1)
        raise Unsupported(
            f"{model} has its batch size fixed at {sizes[0]}, so it cannot run at {batch}. "
            f"Use batches=[{sizes[0]}], export it with a dynamic batch axis, or for an ONNX file give "
            f"--infer-rebatch.{doubt}"
        )


def require_samples(inputs: Arrays, axes: BatchAxes, batch: int) -> None:
    """Refuses an `inputs=` whose count of samples is not the case's."""
    axes.require_answer()
    counts = [
        (axis, values.shape[axis])
        for name, values in inputs.items()
        if (axis := axes.of_input(name, values.ndim)[0]) is not None and axis < values.ndim
    ]
    if counts and all(count != batch for _, count in counts):
        raise InputError(
            f"inputs= holds {counts[0][1]} samples, and this case's batch size is {batch}, so its "
            "QPS would be wrong. Size them by the infer_batch fixture, or set batches=. "
            f"If axis {counts[0][0]} is not the batch, say which is with Model(batch_axis=)."
        )


def some_samples(inputs: Arrays, axes: BatchAxes, start: int, count: int) -> Arrays:
    """A part of a batch."""
    return {
        name: values
        if (axis := axes.of_input(name, values.ndim)[0]) is None or axis >= values.ndim
        else values[(slice(None),) * axis + (slice(start, start + count),)]
        for name, values in inputs.items()
    }


def bind_samples(batch: Batch, tensors: Sequence[Tensor] | None, axes: BatchAxes) -> Arrays:
    """As `bind_batch`, for a dataset's batch. What no `collate` made has its samples first until here."""
    if not batch.stacked:
        return bind_batch(batch.inputs, tensors)
    declared = {tensor.name: tensor for tensor in tensors or ()}
    stacked = batch.inputs if isinstance(batch.inputs, Mapping) else {"input": batch.inputs}
    if len(declared) == len(stacked) == 1:
        stacked = dict(zip(declared, stacked.values(), strict=True))
    elif tensors is not None and not isinstance(batch.inputs, Mapping):
        return bind(batch.inputs, tensors)
    arranged = {name: _arranged(name, values, declared.get(name), axes) for name, values in stacked.items()}
    return bind(arranged, tensors)


def _arranged(name: str, stacked: NDArray[Any], tensor: Tensor | None, axes: BatchAxes) -> NDArray[Any]:
    """Moves the samples to the input's batch axis. Where that is in doubt, the samples' shape may tell."""
    candidates = axes.of_input(name, stacked.ndim) if tensor or not axes.inputs else (0,)
    if candidates == (0,):
        return stacked
    wanted = tensor.shape if tensor else None
    one = (
        stacked[0, ...].reshape(1)
        if wanted and tuple(wanted) == (1,) and stacked[0, ...].size == 1
        else stacked[0, ...]
    )
    views = {
        axis: one if axis is None else np.moveaxis(stacked, 0, axis)
        for axis in candidates
        if axis is None or axis < stacked.ndim
    }
    fitting = [axis for axis, view in views.items() if fits(view.shape, wanted)]
    dynamic = [axis for axis in fitting if axis is not None and wanted and not isinstance(wanted[axis], int)]
    if len({views[axis].shape for axis in dynamic}) > 1 or (len(dynamic) > 1 and len(stacked) > 1):
        raise InputError(
            f"Input {name!r} is {described(wanted)}, and more than one axis could be the batch. {ADVICE}"
        )
    if not fitting:
        # Binding says how it differs from what the model expects.
        return next(iter(views.values()), stacked)
    if fitting[0] is None and not all(np.array_equal(each, stacked[0]) for each in stacked[1:]):
        raise InputError(
            f"Input {name!r} has no batch axis, so the samples of a batch must share its value, and they "
            f"differ. Use batches=[1], or join them with collate=. {ADVICE}"
        )
    return views[fitting[0]].copy(order="C")


def random_inputs(tensors: Sequence[Tensor] | None, shapes: Shapes, axes: BatchAxes, batch: int) -> Arrays:
    """Seeded floats from 0 to 1, for timing a model that has no dataset."""
    axes.require_answer()
    if tensors is None:
        tensors = [
            Tensor(name, "float32", _with_batch(shape, axes.of_input(name, len(shape) + 1)[0], ()))
            for name, shape in shapes.items()
        ]
    inputs = []
    for tensor in tensors:
        if np.dtype(tensor.dtype).kind != "f":
            raise InputError(
                f"Input {described_tensor(tensor)} is no float, so random values would mean nothing to it. "
                "Give the test a dataset=, or pass inputs=."
            )
        declared = axes.signature.inputs.get(tensor.name) if tensor.shape is None else tensor.shape
        axis = axes.of_input(tensor.name, len(declared or ()))[0]
        dynamic = [at for at, size in enumerate(declared or ()) if not isinstance(size, int)]
        if declared is None or (set(dynamic) - {axis} and tensor.name not in shapes):
            raise InputError(
                f"Input {described_tensor(tensor)} has a dynamic axis beside the batch. Give the test a "
                f"dataset=, pass inputs=, or size one sample with Model(shapes={{{tensor.name!r}: (...)}})."
            )
        shape = tuple(size if isinstance(size, int) else None for size in declared)
        inputs.append(dummy_inputs.DummyInput(tensor.name, tensor.dtype, shape))
    return dummy_inputs.generate(inputs, batch)
