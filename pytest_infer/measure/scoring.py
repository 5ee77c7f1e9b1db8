"""Scores an engine on the test's data: against the labels, or against a reference engine."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.binding import bind_batch, random_inputs
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.dataset_pass import by_sample, row, run_batches, select, unpadded
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.agreement import Agreement
from pytest_infer.measure.scores.base import Scores


def score(
    runner: Runner, engine: LoadedEngine, samples: Samples, scorer: Scorer, output: str | None
) -> tuple[Scores, int]:
    """Also returns a checksum of the outputs."""
    crc = 0
    for batch, outputs in _outputs(runner, engine, samples, samples.subset(runner.settings.samples)):
        crc = _checksum(outputs, crc)
        scorer.add(batch, by_sample(select(outputs, output), batch, engine.batch))
    return scorer.finish(), crc


def agree(
    runner: Runner,
    engine: LoadedEngine,
    reference: LoadedEngine,
    output: str | None,
    postprocess: Postprocess | None,
) -> tuple[Agreement, int]:
    """Also returns a checksum of both sides' outputs."""
    crc = 0
    agreement = Agreement()

    def add(batch: Batch, outputs: Arrays) -> None:
        nonlocal crc
        inputs = bind_batch(batch.inputs, reference.info.inputs)
        shapes = [values.shape for values in inputs.values()]
        expected = reference.run(inputs)
        crc = _checksum(expected, _checksum(outputs, crc))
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
        inputs = random_inputs(engine.info.inputs, runner.spec.model.shapes, engine.batch)
        metas = [{"index": index, "id": f"#{index}"} for index in range(engine.batch)]
        add(Batch(inputs, engine.batch, [None] * engine.batch, metas), engine.run(inputs))
    else:
        for batch, outputs in _outputs(runner, engine, samples, samples.subset(runner.settings.samples)):
            add(batch, outputs)
    return agreement, crc


def _checksum(outputs: Arrays, crc: int) -> int:
    for values in outputs.values():
        crc = zlib.crc32(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes(), crc)
    return crc


def _outputs(
    runner: Runner, engine: LoadedEngine, samples: Samples, indices: Sequence[int]
) -> Iterator[tuple[Batch, Arrays]]:
    done = 0
    for batch, outputs in run_batches(engine, samples.batches(indices, engine.batch)):
        yield batch, outputs
        done += batch.count
        runner.progress(f"ran {done} of {len(indices)} samples")
