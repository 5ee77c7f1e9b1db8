"""Scores an engine on the test's data: against the labels, or against a reference engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.dataset_pass import by_sample, row, run_batches, select, unpadded
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.agreement import Agreement
from pytest_infer.measure.scores.base import Scores


def score(
    runner: Runner, engine: LoadedEngine, samples: Samples, scorer: Scorer, output: str | None
) -> Scores:
    for batch, outputs in _outputs(runner, engine, samples, samples.subset(runner.settings.samples)):
        scorer.add(batch, by_sample(select(outputs, output), batch, engine.batch))
    return scorer.finish()


def agree(
    runner: Runner,
    engine: LoadedEngine,
    reference: LoadedEngine,
    output: str | None,
    postprocess: Postprocess | None,
) -> Agreement:
    agreement = Agreement()

    def add(batch: Batch, outputs: Arrays) -> None:
        inputs = bind_batch(batch.inputs, reference.info.inputs)
        shapes = [values.shape for values in inputs.values()]
        expected = reference.run(inputs)
        if output in expected:
            expected = select(expected, output)
        sides = (select(outputs, output), expected)
        if postprocess is None:
            ours, theirs = (unpadded(side, batch.count, engine.batch) for side in sides)
            agreement.add(ours, theirs, shapes)
            return
        ours, theirs = (by_sample(side, batch, engine.batch) for side in sides)
        for index, meta in enumerate(batch.metas):
            agreement.add_sample(row(ours, index), row(theirs, index), postprocess, meta, shapes)

    if (samples := runner.samples()) is None:
        (inputs,) = timing_batches(runner)
        metas = [{"index": index, "id": f"#{index}"} for index in range(engine.batch)]
        add(Batch(inputs, engine.batch, [None] * engine.batch, metas), engine.run(inputs))
    else:
        for batch, outputs in _outputs(runner, engine, samples, samples.subset(runner.settings.samples)):
            add(batch, outputs)
    return agreement


def _outputs(
    runner: Runner, engine: LoadedEngine, samples: Samples, indices: Sequence[int]
) -> Iterator[tuple[Batch, Arrays]]:
    done = 0
    for batch, outputs in run_batches(engine, samples.batches(indices, engine.batch)):
        yield batch, outputs
        done += batch.count
        runner.progress(f"ran {done} of {len(indices)} samples")
