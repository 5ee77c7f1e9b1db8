"""`infer.benchmark()`, from its inputs to the checks on its timings."""

from __future__ import annotations

from dataclasses import replace

from pytest_infer.api.context import Context
from pytest_infer.api.returns import EmulatedMetrics, Metrics, WatchedMetrics
from pytest_infer.api.timings import time_and_judge
from pytest_infer.child.traffic import CONNECTIONS, Traffic
from pytest_infer.comparison import timed_data
from pytest_infer.measure.batches import FEWEST_BATCHES, timed_inputs
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.verdicts import timing_limits

_TAIL_PERCENT = 90


def benchmark(context: Context, inputs: object, traffic: Traffic | None, label: str) -> Metrics:
    runner, recorder = context.runner, context.recorder
    recorder.require_untimed(label)
    if context.engine().is_server and traffic and (traffic.scenario, traffic.streams) == ("server", 1):
        traffic = replace(traffic, streams=CONNECTIONS)
    is_emulated = recorder.result.source == "emulated"
    percents = (percent for _, percent in timing_limits.on_percentiles(recorder.limits, label).values())
    timed = timed_inputs(runner, inputs, for_a_tail=max(percents, default=0) > _TAIL_PERCENT)
    engine = context.engine()
    # Pairs see no tail under load, and a tool or a server has a loop or a life of its own.
    is_brief = context.sink.is_brief and not (traffic or engine.self_timed or engine.is_server)
    plan = BenchmarkPlan(timed, runner.settings, runner.progress, label, traffic, is_brief)
    measured = time_and_judge(
        context, plan, lambda: timed_data.of_benchmark(runner, inputs, len(timed.batches))
    )
    context.precision.ran(plan.batches if inputs is not None else plan.batches[:FEWEST_BATCHES])
    if not any(plan.batches):
        recorder.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
    if traffic and not is_emulated:
        recorder.note(f"{measured.name('qps')} and its latencies are under load: {traffic}")
    size = {name: value for name, value in recorder.result.metrics.items() if name == "model_mb"}
    values = {**measured.metrics, **size}
    if is_brief and not is_emulated:
        return WatchedMetrics(values, context.sink.read_brief_timings)
    return (EmulatedMetrics if is_emulated else Metrics)(values, measured.raw.series_ns)
