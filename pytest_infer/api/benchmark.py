"""`infer.benchmark()`, from its inputs to the checks on its timings."""

from __future__ import annotations

from dataclasses import replace

from pytest_infer.api.context import Context
from pytest_infer.api.returns import EmulatedMetrics, Metrics
from pytest_infer.api.settling import BenchmarkPlan
from pytest_infer.child.traffic import Traffic
from pytest_infer.comparison import data, resources, timings
from pytest_infer.comparison.inputs import input_change
from pytest_infer.comparison.saved import kept_models
from pytest_infer.measure.batches import timing_batches


def benchmark(context: Context, inputs: object, traffic: Traffic | None, prefix: str) -> Metrics:
    runner, recorder = context.runner, context.recorder
    # A label has one timing, since the engine's memory and load are recorded under it too.
    recorder.require_new([prefix + recorder.result.measurement(prefix).rate_metric])

    engine = context.engine()
    source = recorder.result.source
    batches = timing_batches(runner, inputs)
    plan = BenchmarkPlan(batches, runner.settings, runner.progress, prefix, traffic)
    limits = () if source == "emulated" else recorder.limits
    measured, settled = replace(plan, limits=limits).measure_until_settled(engine, runner.reload)

    if source == "emulated":
        measured = replace(measured, timed_on=None, quantiles_ms=())
    elif source != "estimated":
        timed_data = data.timed_data(runner, inputs) if context.stores_results else None
        measured = replace(measured, model_sha256=runner.own_build.sha256, timed_data=timed_data)
    measured = recorder.add(measured, settled)
    if not any(batches):
        recorder.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
    if traffic and source != "emulated":
        recorder.note(f"{prefix}qps and its latencies are under load: {traffic}")
    if context.staging and measured.model_sha256:
        kept_models.stage(context.staging, runner.own_build.path, measured.model_sha256)

    if source in ("emulated", "estimated"):
        recorder.add_judgement(timings.stored(context, measured))
    else:
        if context.recording:
            context.recording.note_benchmark(runner, prefix, batches)
        change = input_change(context, measured, batches)
        recorder.add_judgement(timings.paired(context, measured, batches, change))
        recorder.add_judgement(timings.stored(context, measured, plan, change))
        recorder.add_judgement(resources.judge(context, measured, plan, change))

    size = {name: value for name, value in recorder.result.metrics.items() if name == "model_mb"}
    returned = EmulatedMetrics if source == "emulated" else Metrics
    return returned(
        {**measured.metrics, **size}, {} if measured.latencies_ns is None else {"": measured.latencies_ns}
    )
