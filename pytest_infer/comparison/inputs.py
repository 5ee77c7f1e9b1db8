"""Tells inputs that the model or `preprocess` resized from inputs that are simply other data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.comparison import data
from pytest_infer.comparison.case import ComparedCase
from pytest_infer.comparison.timed_data import SavedSamples
from pytest_infer.engine.runner import Runner
from pytest_infer.measure import timing
from pytest_infer.measure.batches import DESCRIBED_BATCHES
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import Timings
from pytest_infer.results.schema import Result
from pytest_infer.wording import listed

_NAMED_SHAPES = 3


@dataclass(frozen=True)
class InputChange:
    """How the timed inputs differ in shape from the baseline's."""

    candidate: Sequence[Arrays]
    saved: Sequence[Arrays]
    """Another revision's own batches, or the candidate's values cut or repeated to the baseline's shapes."""
    same_samples: bool
    """True if the samples are the baseline's, so that only the model or `preprocess` can be the cause."""

    def __str__(self) -> str:
        ours, theirs = (
            sum(a.size for inputs in side for a in inputs.values()) for side in (self.candidate, self.saved)
        )
        before, now = (
            listed(timed_on.describe(timing.shapes_of(side)).split(), _NAMED_SHAPES, " ")
            for side in (self.saved, self.candidate)
        )
        return f"The inputs {'grew' if ours > theirs else 'changed'} from {before} to {now}."


def input_change(
    case: ComparedCase, measured: Timings, saved: Timings, plan: TimingPlan
) -> InputChange | None:
    """How a benchmark's shapes differ from the baseline's. None if they do not, or if that is not known."""
    runner, entry, batches = case.runner, case.entry, plan.batches
    assert entry
    if own := case.baseline.inputs_for(measured.label):
        if measured.timed_data != "given":
            # As many batches are timed as fit in a bound, so larger ones are fewer.
            own, batches = own[: len(batches)], batches[: len(own)]
        differ = measured.shapes and timing.shapes_of(own) != timing.shapes_of(batches)
        # Smaller `inputs=` are less work, which is no gain of the model's. Larger ones may come from code.
        is_less_work = "given" in (measured.timed_data, saved.timed_data) and _size(batches) < _size(own)
        return InputChange(batches, own, same_samples=not is_less_work) if differ else None
    shapes = saved.shapes
    if not (shapes and measured.shapes) or entry.batch != runner.spec.batch:
        return None
    if any(len(each) != len(batches[0]) for each in shapes):
        return None
    same = _same_samples(runner, measured, saved, entry)
    if same:
        batches = on_saved_samples(case, measured, plan).batches
    # Only the first batches have their shapes on record.
    batches = batches[: len(shapes) if len(shapes) > 1 else DESCRIBED_BATCHES]
    shapes = [shapes[index % len(shapes)] for index in range(len(batches))]
    if shapes == timing.shapes_of(batches):
        return None
    resized = [
        {name: np.resize(values, shape) for (name, values), shape in zip(inputs.items(), each, strict=True)}
        for inputs, each in zip(batches, shapes, strict=True)
    ]
    return InputChange(batches, resized, same)


def on_saved_samples(case: ComparedCase, measured: Timings, plan: TimingPlan) -> TimingPlan:
    """The plan on the samples that a saved timing ran on, where a dataset that has grown still has them."""
    saved, runner, entry = case.saved_timings(measured.label), case.runner, case.entry
    if not (saved and entry and case.baseline.is_stored) or saved.operation != measured.operation:
        return plan
    if measured.timed_data in ("given", saved.timed_data) or entry.batch != runner.spec.batch:
        return plan
    return found.plan(runner, plan) if (found := SavedSamples.of(runner, saved, runner.spec.batch)) else plan


def _size(batches: Sequence[Arrays]) -> float:
    """How many values a call gets on average."""
    return sum(values.size for inputs in batches for values in inputs.values()) / len(batches)


def _same_samples(runner: Runner, measured: Timings, saved: Timings, entry: Result) -> bool:
    """True if both sides were timed on the same samples."""
    if measured.timed_data == "given":
        return False
    if measured.timed_data == "random":
        return saved.timed_data in ("random", None)
    if saved.timed_data is not None:
        return SavedSamples.of(runner, saved, runner.spec.batch) is not None or (
            saved.timed_data == measured.timed_data
        )
    # The entry does not say what it was timed on, so its scores' data must tell, or else its shapes.
    if scored := [each.on for each in entry.scores.values() if each.on.samples]:
        return data.saved_indices(runner, scored[0]) is not None
    return len(measured.shapes) == len(saved.shapes) == 1
