"""`infer.generate()`, from its prompts to the checks on its timings."""

from __future__ import annotations

from pytest_infer.api.context import Context
from pytest_infer.api.returns import EmulatedGeneration, Generation
from pytest_infer.api.timings import time_and_judge
from pytest_infer.comparison import timed_data
from pytest_infer.measure.generation_plan import GenerationPlan
from pytest_infer.measure.prompts import Prompts


def generate(context: Context, prompts: Prompts, label: str) -> Generation:
    runner, recorder = context.runner, context.recorder
    recorder.require_untimed(label)
    context.engine()
    plan = GenerationPlan(prompts, runner.settings, label)
    measured = time_and_judge(context, plan, lambda: _timed_data(context, prompts))
    context.precision.generated(prompts)
    # Prompts are timed in an order of their own.
    places = sorted(range(len(prompts.texts)), key=(prompts.indices or range(len(prompts.texts))).__getitem__)
    texts = [measured.raw.texts[at] for at in places]
    if recorder.result.source == "emulated":
        return EmulatedGeneration(measured.metrics, measured.raw.series_ns, texts)
    context.generations.append(prompts)
    if prompts.streams > 1:
        name = measured.name("ttft_ms")
        recorder.note(f"{name} and the other token timings are under load: {prompts.streams} streams")
    return Generation(measured.metrics, measured.raw.series_ns, texts)


def _timed_data(context: Context, prompts: Prompts) -> str:
    return "given" if prompts.indices is None else timed_data.of_samples(context.runner, prompts.indices)
