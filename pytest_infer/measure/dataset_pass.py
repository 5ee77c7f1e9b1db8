"""Runs a dataset through an engine, and splits the outputs by sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import InputError, suggest


def run_batches(engine: LoadedEngine, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Arrays]]:
    work = ((batch, bind_batch(batch.inputs, engine.info.inputs)) for batch in batches)
    return engine.run_each(work, _describe)


def _describe(batch: Batch) -> str:
    first, last = batch.metas[0]["id"], batch.metas[-1]["id"]
    return f"sample {first}" if batch.count == 1 else f"samples {first} to {last}"


def select(outputs: Arrays, name: str | None) -> Arrays:
    if name is not None and name not in outputs:
        raise InputError(f"The model has no output {name!r}. {suggest(name, outputs)}")
    return outputs if name is None else {name: outputs[name]}


def by_sample(outputs: Arrays, batch: Batch, size: int) -> Arrays:
    """Outputs with one row for each real sample: the padding is cut."""
    rows = {}
    for name, values in outputs.items():
        if values.shape[:1] == (size,):
            rows[name] = values[: batch.count]
        elif size == 1:
            rows[name] = values[None]
        else:
            raise InputError(
                f"Output {name!r} has shape {list(values.shape)} at batch {size}, so it cannot be split "
                "by sample. Choose another with output=, or score at batch 1."
            )
    return rows


def row(outputs: Arrays, index: int) -> Arrays:
    return {name: values[index] for name, values in outputs.items()}


def unpadded(outputs: Arrays, count: int, size: int) -> Arrays:
    """Outputs without the rows of padding, where they have a batch axis."""
    return {
        name: values[:count] if values.shape[:1] == (size,) else values for name, values in outputs.items()
    }
