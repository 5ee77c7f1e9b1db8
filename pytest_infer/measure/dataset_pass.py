"""Runs a dataset through an engine, and splits the outputs by sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.binding import bind_samples
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import InputError, suggest
from pytest_infer.models.batch_axes import BatchAxes

_ROUNDING_SHARE = 0.01


def run_batches(engine: LoadedEngine, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Arrays, Arrays]]:
    """Each batch, with its bound inputs and its outputs, which may not be finite."""
    return engine.run_each((batch, bind_samples(batch, engine.info.inputs, engine.axes)) for batch in batches)


def place_of(batch: Batch) -> str:
    """Names the batch's samples, to follow a clause in a message."""
    first, last = batch.metas[0]["id"], batch.metas[-1]["id"]
    return f", on sample {first}" if batch.count == 1 else f", on samples {first} to {last}"


def select(outputs: Arrays, name: str | None) -> Arrays:
    if name is not None and name not in outputs:
        raise InputError(f"The model has no output {name!r}. {suggest(name, outputs)}")
    return outputs if name is None else {name: outputs[name]}


def require_rows_by_sample(engine: LoadedEngine, samples: Samples, output: str | None) -> None:
    """Refuses an output with a row for each detection, which may match the batch size by chance.

    A batch of one sample's repeats has that many rows only if the sample has exactly one.
    """
    names = [output] if output else list(engine.axes.signature.outputs)
    if engine.batch > 1 and (doubtful := list(filter(engine.axes.may_count_findings, names))):
        for index in range(min(engine.batch, len(samples))):
            for batch, _, outputs in run_batches(engine, samples.batches([index], engine.batch)):
                by_sample(
                    {name: outputs[name] for name in doubtful if name in outputs},
                    batch,
                    engine.batch,
                    engine.axes,
                )


def require_same_answers(engine: LoadedEngine, samples: Samples, indices: Sequence[int]) -> None:
    """Refuses a PyTorch module that answers its first batch differently the second time."""
    first = samples.batches(indices[: engine.batch], engine.batch, as_text=engine.info.takes_text)
    ((batch, inputs, once),) = run_batches(engine, first)
    for name, again in engine.run_unchecked(inputs).items():
        values = once.get(name, again)
        if values.dtype.kind not in "fiub" or not np.isfinite(values).any():
            continue
        # A GPU may add in any order, which moves the last digits.
        noise = _ROUNDING_SHARE * np.abs(values[np.isfinite(values)]).max() if values.dtype.kind == "f" else 0
        if values.shape != again.shape or not np.allclose(values, again, 0, noise, equal_nan=True):
            raise InputError(
                f"Output {name!r} differs between two calls{place_of(batch)}, so a score would be a random "
                "draw. Look for F.dropout without training=self.training, or for state that a call changes. "
                'If the model is random by design, give it options={"random": True}.'
            )


def by_sample(outputs: Arrays, batch: Batch, size: int, axes: BatchAxes) -> Arrays:
    """Outputs with one row for each real sample: the batch axis comes first, and the padding is cut."""
    rows = {}
    for name, values in outputs.items():
        found = axes.of_output(name, values.shape, size)
        if len(found) > 1 and size > 1:
            raise InputError(
                f"Output {name!r} has shape {list(values.shape)} at batch {size}, so axis {found[0]} or "
                f"{found[1]} could be the batch. Say which, as in Model(batch_axis={{{name!r}: 0, ...}})."
            )
        if not found and size > 1:
            raise InputError(
                f"Output {name!r} has shape {list(values.shape)} at batch {size}, so it cannot be split "
                "by sample. Choose another with output=, or score at batch 1. If one of its axes is the "
                f"batch, say so with Model(batch_axis={{{name!r}: AXIS}})."
            )
        rows[name] = np.moveaxis(values, found[0], 0)[: batch.count] if found else values[None]
    return rows


def row(outputs: Arrays, index: int) -> Arrays:
    return {name: values[index] for name, values in outputs.items()}


def unpadded(outputs: Arrays, count: int, size: int, axes: BatchAxes) -> tuple[Arrays, set[str]]:
    """As `by_sample`, but an output that cannot be split stays whole. Also names those that were split."""
    arranged, split = dict(outputs), set()
    for name, values in outputs.items():
        if found := axes.of_output(name, values.shape, size):
            arranged[name] = np.moveaxis(values, found[0], 0)[:count]
        elif axes.is_unbatched:
            arranged[name] = values[None]
        split |= {name} if found or size == 1 else set()
    return arranged, split
