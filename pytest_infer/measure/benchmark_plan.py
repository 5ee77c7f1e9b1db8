"""Times one load's calls, for `infer.benchmark()`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import EngineError
from pytest_infer.measure import timing
from pytest_infer.measure.timing import Timing, TrafficTiming
from pytest_infer.measure.timing_plan import NO_GOAL, Goal
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import RawTimings, Timings
from pytest_infer.settings import Settings

_MIN_CALLS = 5


@dataclass(frozen=True)
class BenchmarkPlan:
    """The `TimingPlan` of one `infer.benchmark()`."""

    batches: Sequence[Arrays]
    settings: Settings
    progress: Callable[[str], None]
    label: str = ""
    traffic: Traffic | None = None

    @property
    def inputs_mb(self) -> float:
        return sum(values.nbytes for inputs in self.batches for values in inputs.values()) / 1e6

    @property
    def is_paired_alike(self) -> bool:
        return self.traffic is None

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        shapes = timing.shapes_of(self.batches)
        unchecked = self._check_outputs(engine)
        measured = Timings(
            operation="benchmark",
            label=self.label,
            timed_on=timed_on.describe(shapes, str(self.traffic or "")),
            shapes=timed_on.distinct(shapes),
            scenario=self.traffic.scenario if self.traffic else None,
            notes=self._warm_up(engine),
        )
        if engine.summarises and not self.traffic:
            measured = replace(measured, metrics=_summary(engine, self.settings.duration_s))
        elif self.traffic and self.traffic.scenario == "offline":
            # Everything arrives at once, so a latency is only a place in the queue.
            timed = self._under_load(engine, self.traffic)
            timed.extend(self.settings.duration_s)
            metrics = {"qps": engine.batch * timed.calls / timed.wall_s, "calls": timed.calls}
            measured = replace(measured, metrics=metrics | engine.traffic_usage())
        else:
            measured = self._time_calls(measured, engine, goal)
        if self.traffic:
            engine.close_streams()
        net_latencies_ns, finite = engine.watched()
        # Outputs are checked before the timed calls and after them. The loop checks those of long calls.
        for index in sorted(unchecked - set(finite)) or ([] if finite else [0]):
            engine.run(self.batches[index])
        kept = net_latencies_ns[-int(measured.metrics["calls"]) :] if net_latencies_ns else ()
        raw = replace(measured.raw, net_latencies_ns=kept, cpu_waits_ms=engine.cpu_waits_ms())
        return replace(measured, raw=raw)

    def _check_outputs(self, engine: LoadedEngine) -> set[int]:
        """Runs each batch once, unless calls are long. Returns the batches that are left to check."""
        self.progress("warming up")
        batches = self.batches[:1] if engine.self_timed else self.batches
        one_shape = len(timing.distinct_shapes(batches)) == 1
        for index, inputs in enumerate(batches):
            start_ns = time.perf_counter_ns()
            engine.run(inputs)
            if index and one_shape and time.perf_counter_ns() - start_ns >= LONG_CALL_NS:
                return set(range(index + 1, len(batches)))
        return set()

    def _warm_up(self, engine: LoadedEngine) -> list[str]:
        """Warms the engine up, and returns a note if its timings did not settle."""
        batches = self.batches[:1] if engine.self_timed else self.batches
        engine.prepare(batches)
        max_s = max(self.settings.max_duration_s / 2, 1)
        if engine.self_timed or timing.warm_up(engine, timing.distinct_shapes(batches), max_s):
            return []
        return ["timings had not settled when warm-up ended; raise --infer-max-duration"]

    def _under_load(self, engine: LoadedEngine, traffic: Traffic) -> TrafficTiming:
        samples = engine.batch * traffic.calls_per_query(engine.batch)
        return TrafficTiming(engine, samples, self.progress, partial(engine.time_traffic, traffic))

    def _time_calls(self, measured: Timings, engine: LoadedEngine, goal: Goal) -> Timings:
        least_s, max_s = self.settings.duration_s, self.settings.max_duration_s
        timed = (
            self._under_load(engine, self.traffic)
            if self.traffic
            else Timing(engine, engine.batch, self.progress, one_block=engine.self_timed)
        )
        timed.extend(least_s)
        timed.drop_cold_start()
        while timed.seconds < least_s or (timed.calls < _MIN_CALLS and timed.seconds < max_s):
            timed.extend(least_s - timed.seconds)
            timed.drop_cold_start()
        while True:
            raw = RawTimings(series_ns={"": timed.latencies_ns}, queue_grows=timed.queue_grows)
            metrics = timed.metrics() | (engine.traffic_usage() if self.traffic else engine.usage())
            measured = replace(measured, metrics=metrics | goal.metrics(raw.series_ns), raw=raw)
            if (more_s := min(goal.shortfall(measured) * timed.seconds, max_s - timed.seconds)) <= 0:
                return replace(measured, quantiles_ms={"": timed.quantiles_ms()})
            timed.extend(more_s)


def _summary(engine: LoadedEngine, seconds: float) -> dict[str, float]:
    metrics = engine.summary(seconds)
    if not metrics.get("mean_ms", 0) > 0:
        raise EngineError(f"The tool behind {engine.title} gave no mean time, only {metrics}.")
    return {"qps": engine.batch * 1e3 / metrics["mean_ms"], **metrics}
