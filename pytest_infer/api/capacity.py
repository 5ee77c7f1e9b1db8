"""`infer.capacity()`, from its bound to the checks on its rate."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from functools import partial

from pytest_infer.api.context import Context
from pytest_infer.api.returns import EmulatedMetrics, Metrics
from pytest_infer.api.timings import time_and_judge
from pytest_infer.child.traffic import CONNECTIONS, Traffic
from pytest_infer.comparison import timed_data
from pytest_infer.errors import InputError
from pytest_infer.measure.batches import FEWEST_BATCHES, timed_inputs
from pytest_infer.measure.capacity import Bound
from pytest_infer.measure.capacity_plan import CapacityPlan
from pytest_infer.results.metrics import percentile_of
from pytest_infer.verdicts import percentiles

_DEFAULT = {"max_p99_ms": 100}


def bound_of(arguments: Mapping[str, object]) -> Bound:
    (name, ms), *others = (arguments or _DEFAULT).items()
    parts = percentile_of(name.removeprefix("max_")) if name.startswith("max_") else None
    if others or parts is None or parts[0]:
        raise InputError(
            f"capacity() takes one bound on a percentile, such as max_p99_ms=100, not {', '.join(arguments)}."
        )
    if isinstance(ms, bool) or not isinstance(ms, numbers.Real) or not 0 < float(ms) < math.inf:
        raise InputError(f"capacity({name}=) cannot be {ms!r}: give a number above 0.")
    percent = parts[1]
    return Bound(
        percent, float(ms), percentiles.calls_needed(percent), partial(percentiles.judge, percent=percent)
    )


def capacity(context: Context, inputs: object, bound: Bound, streams: int | None, label: str) -> Metrics:
    runner, recorder = context.runner, context.recorder
    label = f"{label}_capacity" if label else "capacity"
    recorder.require_untimed(label)
    usual = CONNECTIONS if context.engine().is_server else 1
    traffic = Traffic(streams or usual)
    timed = timed_inputs(runner, inputs, for_a_tail=True)
    plan = CapacityPlan(timed, runner.settings, runner.progress, label, traffic, bound=bound)
    measured = time_and_judge(
        context, plan, lambda: timed_data.of_benchmark(runner, inputs, len(timed.batches))
    )
    context.precision.ran(plan.batches[:FEWEST_BATCHES])
    metrics = {f"capacity_{name}": value for name, value in measured.metrics.items()}
    return (EmulatedMetrics if recorder.result.source == "emulated" else Metrics)(metrics)
