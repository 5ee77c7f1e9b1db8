"""Times a case until its limits on timings are settled, and confirms a breach on a fresh load."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import EngineError
from pytest_infer.measure import timing
from pytest_infer.measure.timing import Timing, TrafficTiming
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Check
from pytest_infer.settings import Settings
from pytest_infer.verdicts import limits, percentiles
from pytest_infer.verdicts.limits import Limit

_MAX_LOADS = 3
_MIN_CALLS = 5

LimitChecks = dict[Limit, Check]


class TimingPlan(ABC):
    """How to time a load. `measure` may be called on any number of loads."""

    prefix: str
    limits: Sequence[Limit]

    @abstractmethod
    def measure(self, engine: LoadedEngine) -> tuple[Measurement, LimitChecks]:
        """Warms up and times one load."""

    @property
    @abstractmethod
    def inputs_mb(self) -> float: ...

    @property
    @abstractmethod
    def is_paired_alike(self) -> bool:
        """True if a paired check puts the same load on the model as this does."""

    def measure_until_settled(
        self, engine: LoadedEngine, reload: Callable[[], LoadedEngine]
    ) -> tuple[Measurement, LimitChecks]:
        """The last load's measurement. A limit is breached only if two loads breached it."""
        measured, checks = self.measure(engine)
        notes = list(measured.notes)
        earlier: LimitChecks = {}
        for _ in range(_MAX_LOADS - 1):
            if _breached(checks).keys() <= earlier.keys():
                break
            earlier |= _breached(checks)
            measured, checks = self.measure(reload())
            notes += measured.notes
        notes += [
            f"{earlier[limit].message}; a fresh load, shown here, did not confirm it"
            for limit in self.limits
            if limit in earlier and limit not in _breached(checks)
        ]
        for limit in _breached(checks).keys() - earlier.keys():
            message = (
                f"{checks[limit].message}, but on one load of {_MAX_LOADS} only; the machine may be busy"
            )
            checks[limit] = replace(checks[limit], verdict="inconclusive", message=message)
        return replace(measured, notes=notes), checks

    def _judge_values(self, measured: Measurement) -> LimitChecks:
        named = {measured.name(name): value for name, value in measured.metrics.items()}
        return {each: limits.judge(each, named[each.metric]) for each in self.limits if each.metric in named}


@dataclass(frozen=True)
class BenchmarkPlan(TimingPlan):
    """How one `infer.benchmark()` times a load."""

    batches: Sequence[Arrays]
    settings: Settings
    progress: Callable[[str], None]
    prefix: str = ""
    traffic: Traffic | None = None
    limits: Sequence[Limit] = field(default=())

    @property
    def inputs_mb(self) -> float:
        return sum(values.nbytes for inputs in self.batches for values in inputs.values()) / 1e6

    @property
    def is_paired_alike(self) -> bool:
        return self.traffic is None

    def measure(self, engine: LoadedEngine) -> tuple[Measurement, LimitChecks]:
        described = timed_on.describe(timing.shapes_of(self.batches), str(self.traffic or ""))
        unchecked = self._check_outputs(engine)
        measured = Measurement(prefix=self.prefix, timed_on=described, notes=self._warm_up(engine))
        if engine.summarises and not self.traffic:
            measured = replace(measured, metrics=_summary(engine, self.settings.duration_s))
            checks = self._judge_values(measured)
        elif self.traffic and self.traffic.scenario == "offline":
            # Everything arrives at once, so a latency is only a place in the queue.
            timed = self._under_load(engine, self.traffic)
            timed.extend(self.settings.duration_s)
            metrics = {"qps": engine.batch * timed.calls / timed.wall_s, "calls": timed.calls}
            measured = replace(measured, metrics=metrics | engine.traffic_usage())
            checks = self._judge_values(measured)
        else:
            measured, checks = self._time_calls(measured, engine)
        if self.traffic:
            engine.close_streams()
        net_latencies_ns, finite = engine.watched()
        # Outputs are checked before the timed calls and after them. The loop checks those of long calls.
        for index in sorted(unchecked - set(finite)) or ([] if finite else [0]):
            engine.run(self.batches[index])
        kept = net_latencies_ns[-int(measured.metrics["calls"]) :] if net_latencies_ns else ()
        return replace(measured, net_latencies_ns=kept, cpu_waits_ms=engine.cpu_waits_ms()), checks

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
        """Returns notes."""
        batches = self.batches[:1] if engine.self_timed else self.batches
        engine.prepare(batches)
        max_s = max(self.settings.max_duration_s / 2, 1)
        if engine.self_timed or timing.warm_up(engine, timing.distinct_shapes(batches), max_s):
            return []
        return ["timings had not settled when warm-up ended; raise --infer-max-duration"]

    def _under_load(self, engine: LoadedEngine, traffic: Traffic) -> TrafficTiming:
        samples = engine.batch * traffic.calls_per_query(engine.batch)
        return TrafficTiming(engine, samples, self.progress, partial(engine.time_traffic, traffic))

    def _time_calls(self, measured: Measurement, engine: LoadedEngine) -> tuple[Measurement, LimitChecks]:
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
        percents = self._limited_percents()
        while True:
            metrics = timed.metrics() | (engine.traffic_usage() if self.traffic else engine.usage())
            metrics |= {name: timed.percentile_ms(percent) for name, percent in percents.values()}
            measured = replace(measured, metrics=metrics, latencies_ns=timed.latencies_ns)
            checks, more_calls = self._judge_values(measured), 0
            for limit, (name, percent) in percents.items():
                if limit.bound == "max":
                    checks[limit] = _judge_percentile(limit, percent, metrics[name], timed)
                    if checks[limit].verdict == "inconclusive":
                        more_calls = max(more_calls, further_calls(percent, timed.calls))
            if (more_s := min(more_calls * timed.seconds / timed.calls, max_s - timed.seconds)) <= 0:
                return replace(measured, quantiles_ms=timed.quantiles_ms()), checks
            timed.extend(more_s)

    def _limited_percents(self) -> dict[Limit, tuple[str, float]]:
        """For each limit on a percentile of this benchmark, the metric's plain name and its percent."""
        return {
            limit: (limit.metric.removeprefix(self.prefix), parts[1])
            for limit in self.limits
            if (parts := percentile_of(limit.metric)) and parts[0] == self.prefix
        }


def _breached(checks: LimitChecks) -> LimitChecks:
    return {limit: check for limit, check in checks.items() if check.verdict == "breached"}


def _judge_percentile(limit: Limit, percent: float, value_ms: float, timed: Timing) -> Check:
    check = limits.judge_percentile(
        limit, percent, value_ms, timed.calls, timed.calls_slower_than(limit.value)
    )
    if check.verdict == "ok" and timed.queue_grows:
        doubt = "queries arrive faster than they are answered, so a longer run would breach it"
        return replace(check, verdict="inconclusive", message=f"{limit} is not settled: {doubt}")
    return check


def further_calls(percent: float, calls: int) -> int:
    """Each check risks a false verdict, so there are few: once there are enough calls, they double."""
    lacking = percentiles.calls_needed(percent) - calls
    return min(lacking + 5, calls * 4) if lacking > 0 else calls


def _summary(engine: LoadedEngine, seconds: float) -> dict[str, float]:
    metrics = engine.summary(seconds)
    if not metrics.get("mean_ms", 0) > 0:
        raise EngineError(f"The tool behind {engine.title} gave no mean time, only {metrics}.")
    return {"qps": engine.batch * 1e3 / metrics["mean_ms"], **metrics}
