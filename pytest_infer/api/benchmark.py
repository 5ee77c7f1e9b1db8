"""`infer.benchmark()`, from its inputs to the checks on its timings."""

from __future__ import annotations

from pytest_infer.api.context import Context
from pytest_infer.api.returns import EmulatedMetrics, Metrics
from pytest_infer.api.timings import time_and_judge
from pytest_infer.child.traffic import Traffic
from pytest_infer.comparison import data
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.benchmark_plan import BenchmarkPlan


def benchmark(context: Context, inputs: object, traffic: Traffic | None, label: str) -> Metrics:
    runner, recorder = context.runner, context.recorder
    recorder.require_untimed(label)
    context.engine()
    is_emulated = recorder.result.source == "emulated"
    plan = BenchmarkPlan(timing_batches(runner, inputs), runner.settings, runner.progress, label, traffic)
    measured = time_and_judge(context, plan, lambda: data.timed_data(runner, inputs))
    context.precision.ran(plan.batches)
    if not any(plan.batches):
        recorder.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
    if traffic and not is_emulated:
        recorder.note(f"{measured.name('qps')} and its latencies are under load: {traffic}")
    size = {name: value for name, value in recorder.result.metrics.items() if name == "model_mb"}
    return (EmulatedMetrics if is_emulated else Metrics)({**measured.metrics, **size}, measured.raw.series_ns)
