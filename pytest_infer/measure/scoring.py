"""Scores an engine on the test's data: against the labels, or against a reference engine."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_infer import settings
from pytest_infer.backends import registry
from pytest_infer.backends.info import Takes
from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.binding import bind_samples
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError
from pytest_infer.measure import dataset_pass, logits
from pytest_infer.measure.agreement.outputs import Agreement, renamed
from pytest_infer.measure.dataset_pass import by_sample, place_of, row, select
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.base import Scores
from pytest_infer.measure.scores.class_labels import UnknownClass
from pytest_infer.measure.scores.named_classes import label_columns, with_class_names
from pytest_infer.models.batch_axes import BatchAxes


def score(
    runner: Runner,
    engine: LoadedEngine,
    samples: Samples,
    new_scorer: Callable[[], Scorer],
    output: str | None,
    indices: Sequence[int],
) -> tuple[Scores, int]:
    """Scores the samples at `indices`. Also returns a checksum of the outputs."""
    dataset_pass.require_rows_by_sample(engine, samples, output)
    if registry.info(runner.spec.backend).takes is Takes.TORCH and not _may_be_random(runner.spec.options):
        dataset_pass.require_same_answers(engine, samples, indices)

    def scored(classes: Mapping[str, Sequence[Any]]) -> tuple[Scores, int]:
        crc = 0
        with closing(new_scorer()) as scorer, closing(_outputs(runner, engine, samples, indices)) as results:
            scorer.name_classes(samples.class_names)
            own = runner.processor.classes if runner.processor and not scorer.postprocesses else ()
            columns = label_columns(own, samples.class_names) if own else None
            for batch, inputs, outputs in results:
                if columns and samples.labelled:
                    batch = replace(batch, labels=list(map(columns, batch.labels)))
                crc = _checksum(engine.require_finite(inputs, outputs, place_of(batch)), crc)
                tokens = _tokens(engine, inputs, outputs) if scorer.reads_tokens else None
                if tokens and isinstance(batch.inputs, Mapping):
                    tokens = replace(tokens, labels=batch.inputs.get(logits.LABELS))
                # A decoder also returns its cache, and one that tokenises returns its tokens.
                is_plain = (scorer.reads_tokens or engine.info.takes_text) and not scorer.postprocesses
                name = _logits_among(outputs) if is_plain and output is None else output
                rows = by_sample(select(outputs, name), batch, engine.batch, engine.axes)
                scorer.add(batch, rows, classes, tokens)
            return with_class_names(scorer.finish(), own), crc

    try:
        return scored(engine.classes())
    except UnknownClass as error:
        # The labels may number the columns, whatever the model calls them.
        try:
            return scored({})
        except InputError:
            raise InputError(str(error)) from None


def agree(
    runner: Runner,
    engine: LoadedEngine,
    reference: LoadedEngine,
    output: str | None,
    postprocess: Postprocess | None,
    indices: Sequence[int],
    agreement: Agreement,
) -> int:
    """Adds both sides' outputs to `agreement`, and returns their checksum."""
    crc = 0
    samples = runner.samples()

    def for_reference(batch: Batch) -> Arrays:
        return bind_samples(batch, reference.info.inputs, reference.axes)

    def add(batch: Batch, own_inputs: Arrays, outputs: Arrays, inputs: Arrays, expected: Arrays) -> None:
        nonlocal crc
        shapes = [_batch_first(values.shape, reference.axes, name) for name, values in inputs.items()]
        place = place_of(batch) if samples else ""
        engine.require_finite(own_inputs, _without_shared_infinities(outputs, expected), place)
        reference.require_finite(inputs, _without_shared_infinities(expected, outputs))
        crc = _checksum(expected, _checksum(outputs, crc))
        tokens = _tokens(engine, own_inputs, outputs)
        if engine.info.takes_text:
            _require_same_tokens(tokens, _tokens(reference, inputs, expected), batch)
            outputs, expected = (_without_tokens(each) for each in (outputs, expected))
        if output in expected:
            expected = select(expected, output)
        sides = ((engine, select(outputs, output)), (reference, expected))
        if postprocess is None:
            # Both sides are split alike, since a converter may have dropped the names of their axes.
            matched = renamed(sides[0][1], expected) or expected
            (ours, split), (theirs, _) = (
                dataset_pass.unpadded(each, batch.count, engine.batch, engine.axes)
                for each in (sides[0][1], matched)
            )
            ids = [meta["id"] for meta in batch.metas]
            real = tokens and Tokens(tokens.ids[: batch.count], tokens.mask[: batch.count])
            if real and engine.info.takes_text:
                agreement.add_texts(ours, theirs, real.mask, ids)
            else:
                agreement.add(ours, theirs, shapes, dict.fromkeys(split, ids), real)
            return
        ours, theirs = (by_sample(each, batch, side.batch, side.axes) for side, each in sides)
        for index, meta in enumerate(batch.metas):
            own = tokens and Tokens(tokens.ids[index : index + 1], tokens.mask[index : index + 1])
            agreement.add_sample(row(ours, index), row(theirs, index), postprocess, meta, shapes, own)

    if samples is None:
        inputs = engine.random_inputs()
        metas = [{"index": index, "id": f"#{index}"} for index in range(engine.batch)]
        batch = Batch(inputs, engine.batch, [None] * engine.batch, metas, stacked=False)
        outputs, bound = engine.run_unchecked(inputs), for_reference(batch)
        add(batch, inputs, outputs, bound, reference.run_unchecked(bound))
        return crc
    if postprocess:
        dataset_pass.require_rows_by_sample(engine, samples, output)
    with closing(_outputs(runner, engine, samples, indices)) as own:
        work = ((each, for_reference(each[0])) for each in own)
        with closing(runner.run_each(reference, work, math.ceil(len(indices) / engine.batch))) as results:
            for ours, bound, expected in results:
                add(*ours, bound, expected)
    return crc


def _may_be_random(options: Mapping[str, Any]) -> bool:
    return bool(settings.checked(settings.switch, options.get("random", False), "The option random"))


def _tokens(engine: LoadedEngine, inputs: Arrays, outputs: Arrays) -> Tokens | None:
    batch_first = {
        name: values.T if values.ndim == 2 and engine.axes.of_input(name, 2)[0] == 1 else values
        for name, values in inputs.items()
    }
    return Tokens.among(batch_first, outputs)


def _logits_among(outputs: Arrays) -> str | None:
    floats = [name for name, values in outputs.items() if values.dtype.kind == "f"]
    return "logits" if "logits" in outputs else floats[0] if len(floats) == 1 else None


def _without_tokens(outputs: Arrays) -> Arrays:
    return {name: values for name, values in outputs.items() if name not in (logits.IDS, logits.MASK)}


def _require_same_tokens(ours: Tokens | None, theirs: Tokens | None, batch: Batch) -> None:
    if ours and theirs and not np.array_equal(ours.ids, theirs.ids):
        raise InputError(
            f"The model and the reference split the text into other tokens{place_of(batch)}, so their logits "
            "cannot be compared. Give agreement() a reference with the same tokeniser."
        )


def _batch_first(shape: tuple[int, ...], axes: BatchAxes, name: str) -> tuple[int, ...]:
    axis = axes.of_input(name, len(shape))[0]
    return (1, *shape) if axis is None else (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])


def _without_shared_infinities(outputs: Arrays, other: Arrays) -> Arrays:
    twins = renamed(outputs, other) or other
    return {
        name: np.where(values == twins[name], 0, values)
        if values.dtype.kind == "f"
        and np.isinf(values).any()
        and name in twins
        and twins[name].shape == values.shape
        else values
        for name, values in outputs.items()
    }


def _checksum(outputs: Arrays, crc: int) -> int:
    for values in outputs.values():
        crc = zlib.crc32(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes(), crc)
    return crc


def _outputs(
    runner: Runner, engine: LoadedEngine, samples: Samples, indices: Sequence[int]
) -> Generator[tuple[Batch, Arrays, Arrays], None, None]:
    """Each batch, with its bound inputs and its outputs, which may not be finite. Close the result."""
    batches = samples.batches(indices, engine.batch, as_text=engine.info.takes_text)
    work = ((batch, bind_samples(batch, engine.info.inputs, engine.axes)) for batch in batches)
    done = 0
    with closing(runner.run_each(engine, work, math.ceil(len(indices) / engine.batch))) as results:
        for batch, inputs, outputs in results:
            yield batch, inputs, outputs
            done += batch.count
            runner.session.progress.count("ran", done, len(indices), "samples")
