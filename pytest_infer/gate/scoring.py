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
from pytest_infer.measure.accuracy import Scorer, Scores
from pytest_infer.measure.agreement import Agreement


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
    rig: Rig, model: Model, engine: LoadedEngine, reference: LoadedEngine, output: str | None
) -> Agreement:
    agreement = Agreement()

    def add(inputs: object, outputs: Arrays, count: int) -> None:
        expected = reference.run(bind_batch(inputs, reference.info.inputs))
        if output in expected:
            expected = passes.select(expected, output)
        ours = passes.select(outputs, output)
        agreement.add(*(passes.unpadded(side, count, engine.batch) for side in (ours, expected)))

    if (samples := rig.samples()) is None:
        (inputs,) = rig.timing_inputs(engine, model)
        add(inputs, engine.run(inputs), engine.batch)
    else:
        for batch, outputs in _outputs(rig, engine, samples, samples.subset(rig.settings.samples)):
            add(batch.inputs, outputs, batch.count)
    return agreement
