"""Chooses the batches that a case is timed or scored on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_infer.backends import fitting
from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.examples import batches_in
from pytest_infer.datasets.samples import Samples
from pytest_infer.engine import binding
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError
from pytest_infer.measure.dataset_pass import place_of

FEWEST_BATCHES = 8
DESCRIBED_BATCHES = 16
"""How many of the timed batches a result describes, by their shapes and their samples' fingerprint."""
# The most batches, samples and bytes. Preprocessing and sending more would cost more than timing them.
_USUAL, _FOR_A_TAIL = (128, 256, 16_000_000), (1024, 2048, 256_000_000)


@dataclass(frozen=True)
class TimedInputs:
    """What one benchmark calls. Get it from `timed_inputs`."""

    batches: Sequence[Arrays]
    """They are called in this order, again and again. Any first few stand for the whole."""
    names: Sequence[str]
    """What a message calls each of those."""
    further: Sequence[Arrays] = ()
    """More of the same, which only a limit on a percentile needs."""
    largest: Arrays | None = None
    """The batch with the most values, if they differ. It is always called, however short the benchmark."""
    is_given: bool = False
    """True for the user's own list, whose first few need not stand for the whole."""

    @classmethod
    def of(cls, batches: Sequence[Arrays]) -> TimedInputs:
        return cls(
            batches, [f"input {number}" for number in range(1, len(batches) + 1)], (), _largest(batches)
        )


def timed_inputs(
    runner: Runner, given: object = None, *, for_a_tail: bool = False, among: int = 0
) -> TimedInputs:
    """Those given, else a sample of the dataset, else random floats. `among` keeps to its first samples."""
    engine, size = runner.engine(), runner.spec.batch
    if given is not None:
        batches = [fitting.bind(inputs, engine.info.inputs) for inputs in batches_in(given)]
        for inputs in batches:
            binding.require_samples(inputs, engine.axes, size)
        return replace(TimedInputs.of(batches), is_given=True)
    if (samples := runner.samples()) is None:
        return TimedInputs.of([engine.random_inputs()])
    order = samples.timing_order(size, runner.settings.samples, among)
    chosen = order.first(_FOR_A_TAIL[0] if for_a_tail else _USUAL[0])
    upcoming = (batch_of(engine, samples, indices) for indices in chosen)
    batches = _within(upcoming, _USUAL, size, [])
    every = _within(upcoming, _FOR_A_TAIL, size, batches) if for_a_tail else batches
    has_largest = order.batches[-1] in chosen[: len(every)]
    largest = _largest([*every, *([] if has_largest else [batch_of(engine, samples, order.batches[-1])])])
    names = [_named(samples.ids(indices)) for indices in chosen[: len(batches)]]
    return TimedInputs(batches, names, every[len(batches) :], largest)


def timing_batches(runner: Runner, given: object = None) -> Sequence[Arrays]:
    """The first few of `timed_inputs`, for a use that needs no more."""
    if given is not None or (samples := runner.samples()) is None:
        return timed_inputs(runner, given).batches
    chosen = samples.timing_order(runner.spec.batch, runner.settings.samples).first(FEWEST_BATCHES)
    return [batch_of(runner.engine(), samples, indices) for indices in chosen]


def batch_of(engine: LoadedEngine, samples: Samples, indices: Sequence[int]) -> Arrays:
    """These samples as one batch. If their shapes cannot be stacked, the first stands for them all."""

    def stacked(chosen: Sequence[int]) -> Arrays:
        (batch,) = samples.batches(chosen, engine.batch, as_text=engine.info.takes_text)
        return binding.bind_samples(batch, engine.info.inputs, engine.axes)

    try:
        return stacked(indices)
    except InputError:
        # A dataset may keep equal shapes together, which shuffling undid. If it does not, this raises too.
        stacked(range(min(len(samples), engine.batch)))
        return stacked(indices[:1])


def _within(
    upcoming: Iterator[Arrays], bounds: tuple[int, int, int], size: int, so_far: list[Arrays]
) -> list[Arrays]:
    most_batches, most_samples, most_bytes = bounds
    batches, used_bytes = list(so_far), sum(map(bytes_of, so_far))
    for inputs in itertools.islice(
        upcoming, max(FEWEST_BATCHES, min(most_batches, most_samples // size)) - len(batches)
    ):
        batches.append(inputs)
        if (used_bytes := used_bytes + bytes_of(inputs)) >= most_bytes and len(batches) >= FEWEST_BATCHES:
            break
    return batches


def bytes_of(inputs: Arrays) -> int:
    return sum(sum(map(len, each.flat)) if each.dtype.hasobject else each.nbytes for each in inputs.values())


def _largest(batches: Sequence[Arrays]) -> Arrays | None:
    return max(batches, key=bytes_of) if len(set(map(bytes_of, batches))) > 1 else None


def _named(ids: Sequence[str]) -> str:
    return f"sample {ids[0]}" if len(ids) == 1 else f"the batch with sample {ids[0]}"


def scored_batches(runner: Runner) -> Iterator[tuple[str, Arrays]]:
    """The inputs that the case was scored on, each with a clause that names its samples. It loads nothing."""
    engine = runner.own_loads[-1]
    if (samples := runner.samples()) is None:
        yield "", engine.random_inputs()
        return
    indices = samples.subset(runner.settings.samples)
    for batch in samples.batches(indices, engine.batch, as_text=engine.info.takes_text):
        yield place_of(batch), binding.bind_samples(batch, engine.info.inputs, engine.axes)
