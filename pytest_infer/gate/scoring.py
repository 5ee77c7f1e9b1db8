"""Passes over the dataset: against its labels, or against a reference engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_infer.assets.model import Model
from pytest_infer.assets.samples import Batch, Samples
from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.gate.rig import Rig
from pytest_infer.measure import passes
from pytest_infer.measure.accuracy import Postprocess, Scorer
from pytest_infer.measure.agreement import Agreement
from pytest_infer.measure.tally import Scores


def _outputs(
    rig: Rig, engine: LoadedEngine, samples: Samples, indices: Sequence[int]
) -> Iterator[tuple[Batch, Arrays]]:
    done = 0
    for batch, outputs in passes.run_batches(engine, samples.batches(indices, engine.batch)):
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
        scorer.add(batch, passes.by_sample(passes.select(outputs, output), batch, engine.batch))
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
            expected = passes.select(expected, output)
        sides = (passes.select(outputs, output), expected)
        if postprocess is None:
            ours, theirs = (passes.unpadded(side, batch.count, engine.batch) for side in sides)
            agreement.add(ours, theirs, shapes)
            return
        ours, theirs = (passes.by_sample(side, batch, engine.batch) for side in sides)
        for row, meta in enumerate(batch.metas):
            agreement.add_sample(passes.row(ours, row), passes.row(theirs, row), postprocess, meta, shapes)

    if (samples := rig.samples()) is None:
        (inputs,) = rig.timing_inputs(engine, model)
        metas = [{"index": index, "id": f"#{index}"} for index in range(engine.batch)]
        add(Batch(inputs, engine.batch, [None] * engine.batch, metas), engine.run(inputs))
    else:
        for batch, outputs in _outputs(rig, engine, samples, samples.subset(rig.settings.samples)):
            add(batch, outputs)
    return agreement
