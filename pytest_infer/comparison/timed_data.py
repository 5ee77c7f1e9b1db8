"""Says which samples a timing ran on, and finds a baseline's timed samples in the candidate's dataset.

`Timings.timed_data` is "given", "random", or "COUNT:FINGERPRINT:LENGTH". That is the fingerprint of the first
COUNT samples that are timed of a dataset of that LENGTH. Without a length, they were its first or its subset.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_infer.backends.text_generator import Prompt
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.batches import DESCRIBED_BATCHES, TimedInputs, batch_of, timed_inputs
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.measure.generation_plan import GenerationPlan
from pytest_infer.measure.prompts import checked_prompts
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.results.measurement import Timings


def of_benchmark(runner: Runner, given: object, batches: int) -> str:
    if given is not None:
        return "given"
    if runner.samples() is None:
        return "random"
    return of_samples(runner, _in_timing_order(runner, min(batches, DESCRIBED_BATCHES), runner.spec.batch))


def of_samples(runner: Runner, indices: Sequence[int]) -> str:
    samples = runner.samples()
    assert samples is not None
    return f"{len(indices)}:{samples.fingerprint(indices)}:{len(samples)}"


@dataclass(frozen=True)
class SavedSamples:
    """Where the samples that a baseline's timing describes are in the candidate's dataset."""

    indices: Sequence[int]
    among: int
    """The length that the dataset had, or 0 if the timing had these samples and no others."""

    @classmethod
    def of(cls, runner: Runner, saved: Timings, batch: int) -> SavedSamples | None:
        """None if the dataset lacks them. `batch` is the size that they were timed at."""
        count, fingerprint, length, *_ = [*(saved.timed_data or "").split(":"), "", ""]
        if (samples := runner.samples()) is None or not count.isdecimal() or not 0 < int(count) < 10**6:
            return None
        among = int(length) if length.isdecimal() else 0
        if not among:
            choices = [range(min(int(count), len(samples))), samples.subset(int(count))]
        else:
            choices = [_in_timing_order(runner, -(-int(count) // batch), batch, min(among, len(samples)))]
        return next((cls(each, among) for each in choices if samples.fingerprint(each) == fingerprint), None)

    def plan(self, runner: Runner, own: TimingPlan) -> TimingPlan:
        """The candidate's plan, on the samples that the baseline timed."""
        samples, size = runner.samples(), runner.spec.batch
        assert samples is not None
        if isinstance(own, GenerationPlan):
            texts = checked_prompts(samples.prompts(self.indices), Prompt.parse(own.prompts.texts[0]).fields)
            prompts = replace(own.prompts, texts=texts, indices=self.indices)
            return replace(own, prompts=prompts, texts=dict.fromkeys(range(len(self.indices)), ""))
        assert isinstance(own, BenchmarkPlan)
        if self.among:
            return replace(own, inputs=timed_inputs(runner, among=self.among))
        starts = range(0, len(self.indices), size)
        batches = [batch_of(runner.engine(), samples, self.indices[at : at + size]) for at in starts]
        return replace(own, inputs=TimedInputs.of(batches))


def _in_timing_order(runner: Runner, batches: int, size: int, among: int = 0) -> list[int]:
    samples = runner.samples()
    assert samples is not None
    order = samples.timing_order(size, runner.settings.samples, among)
    return [index for each in order.first(batches) for index in each]
