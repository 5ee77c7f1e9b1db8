"""Passes over the dataset: against its labels, or against a reference engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Rig
from pytest_infer.measure import dataset_pass
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.agreement import Agreement
from pytest_infer.measure.scores.base import Scores
from pytest_infer.models.model import Model


def _outputs(
    rig: Rig, engine: LoadedEngine, samples: Samples, indices: Sequence[int]
) -> Iterator[tuple[Batch, Arrays]]:
    done = 0
    for batch, outputs in dataset_pass.run_batches(engine, samples.batches(indices, engine.batch)):
        yield batch, outputs
        done += batch.count
        rig.progress(f"ran {done} of {len(indices)} samples")


def score(
    rig: Rig,
    engine: LoadedEngine,
    samples: Samples,
    indices: Sequence[int],
    scorer: Scorer,
    output: str | None,
) -> Scores:
    for batch, outputs in _outputs(rig, engine, samples, indices):
        scorer.add(batch, dataset_pass.by_sample(dataset_pass.select(outputs, output), batch, engine.batch))
    return scorer.finish()


def agree(
    rig: Rig,
    model: Model,
    engine: LoadedEngine,
    reference: LoadedEngine,
    output: str | None,
    postprocess: Postprocess | None = None,
) -> Agreement:
    agreement = Agreement()

    def add(batch: Batch, outputs: Arrays) -> None:
        inputs = bind_batch(batch.inputs, reference.info.inputs)
        shapes = [values.shape for values in inputs.values()]
        expected = reference.run(inputs)
        if output in expected:
            expected = dataset_pass.select(expected, output)
        sides = (dataset_pass.select(outputs, output), expected)
        if postprocess is None:
            ours, theirs = (dataset_pass.unpadded(side, batch.count, engine.batch) for side in sides)
            agreement.add(ours, theirs, shapes)
            return
        ours, theirs = (dataset_pass.by_sample(side, batch, engine.batch) for side in sides)
        for row, meta in enumerate(batch.metas):
            agreement.add_sample(
                dataset_pass.row(ours, row), dataset_pass.row(theirs, row), postprocess, meta, shapes
            )

    if (samples := rig.samples()) is None:
        (inputs,) = rig.timing_inputs(engine, model)
        metas = [{"index": index, "id": f"#{index}"} for index in range(engine.batch)]
        add(Batch(inputs, engine.batch, [None] * engine.batch, metas), engine.run(inputs))
    else:
        for batch, outputs in _outputs(rig, engine, samples, samples.subset(rig.settings.samples)):
            add(batch, outputs)
    return agreement
