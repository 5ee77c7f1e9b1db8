"""Times a case until its timing limits are settled, and confirms a breach on a fresh load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import EngineError
from pytest_infer.measure import timing
from pytest_infer.measure.timing import Timing, TrafficTiming
from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Check
from pytest_infer.settings import Settings
from pytest_infer.verdicts import limits, percentiles
from pytest_infer.verdicts.limits import Limit

_MAX_LOADS = 3
_MIN_CALLS = 5


@dataclass
class Reading:
    """One load's figures, under their names without a label, and the checks on them."""

    timing: Timing | None = None
    """None where there are no calls' latencies to speak of."""
    metrics: dict[str, float] = field(default_factory=dict)
    checks: dict[Limit, Check] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def breached(self) -> set[Limit]:
        return {limit for limit, check in self.checks.items() if check.verdict == "breached"}


@dataclass
class Benchmark:
    batches: Sequence[Arrays]
    limits: Sequence[Limit]
    prefix: str
    settings: Settings
    progress: Callable[[str], None]
    traffic: Traffic | None = None

    def run(self, engine: LoadedEngine, reload: Callable[[], LoadedEngine]) -> Reading:
        reading = self.read(engine)
        earlier: dict[Limit, Check] = {}
        for _ in range(_MAX_LOADS - 1):
            if reading.breached <= earlier.keys():
                break
            earlier |= {limit: reading.checks[limit] for limit in reading.breached}
            before, reading = reading, self.read(reload())
            reading.notes += before.notes
        reading.notes += [
            f"{earlier[limit].message}; a fresh load, shown here, did not confirm it"
            for limit in self.limits
            if limit in earlier and limit not in reading.breached
        ]
        for limit in reading.breached - earlier.keys():
            check = reading.checks[limit]
            message = f"{check.message}, but on one load of {_MAX_LOADS} only; the machine may be busy"
            reading.checks[limit] = replace(check, verdict="inconclusive", message=message)
        return reading

    def read(self, engine: LoadedEngine) -> Reading:
        """Warms up and times one load."""
        max_s = self.settings.max_duration_s
        reading = Reading()
        self.progress("warming up")
        batches = self.batches[:1] if engine.self_timed else self.batches
        # The timed loop drops its outputs, so they are checked before it and after it.
        for inputs in batches:
            engine.run(inputs)
        engine.prepare(batches)
        if not engine.self_timed and not timing.warm_up(
            engine, timing.distinct_shapes(batches), max(max_s / 2, 1)
        ):
            reading.notes.append("timings had not settled when warm-up ended; raise --infer-max-duration")
        if engine.summarises and not self.traffic:
            self._judge_summary(reading, _summary(engine, self.settings.duration_s))
        elif self.traffic and self.traffic.scenario == "offline":
            # Everything arrives at once, so a latency is only a place in the queue.
            timed = self._under_load(engine, self.traffic)
            timed.extend(self.settings.duration_s)
            figures = {"qps": engine.batch * timed.calls / timed.wall_s, "calls": timed.calls}
            self._judge_summary(reading, figures | engine.traffic_usage())
        else:
            self._time_until_settled(reading, engine)
        if self.traffic:
            engine.close_streams()
        engine.run(self.batches[0])
        return reading

    def _under_load(self, engine: LoadedEngine, traffic: Traffic) -> TrafficTiming:
        samples = engine.batch * traffic.calls_per_query(engine.batch)
        return TrafficTiming(engine, samples, self.progress, partial(engine.time_traffic, traffic))

    def _time_until_settled(self, reading: Reading, engine: LoadedEngine) -> None:
        least_s, max_s = self.settings.duration_s, self.settings.max_duration_s
        timed = reading.timing = (
            self._under_load(engine, self.traffic)
            if self.traffic
            else Timing(engine, engine.batch, self.progress, one_block=engine.self_timed)
        )
        timed.extend(least_s)
        timed.drop_cold_start()
        while timed.seconds < least_s or (timed.calls < _MIN_CALLS and timed.seconds < max_s):
            timed.extend(least_s - timed.seconds)
        usage = engine.traffic_usage if self.traffic else engine.usage
        while (more_s := min(self._judge(reading, timed, usage()), max_s - timed.seconds)) > 0:
            timed.extend(more_s)

    def _judge_summary(self, reading: Reading, metrics: dict[str, float]) -> None:
        reading.metrics = metrics
        named = {self.prefix + name: value for name, value in metrics.items()}
        reading.checks = {
            each: limits.judge(each, named[each.metric]) for each in self.limits if each.metric in named
        }

    def _judge(self, reading: Reading, timed: Timing, usage: dict[str, float]) -> float:
        """Judges the calls so far, and returns how many more seconds of them the next look needs."""
        reading.metrics = timed.metrics() | usage
        more_calls = 0
        for limit in self.limits:
            if not limit.metric.startswith(self.prefix):
                continue
            name = limit.metric.removeprefix(self.prefix)
            parts = percentile_of(name)
            percent = parts[1] if parts and not parts[0] else None
            if percent:
                reading.metrics[name] = timed.percentile_ms(percent)
            if percent and limit.bound == "max":
                slow_calls = timed.calls_slower_than(limit.value)
                check = limits.judge_percentile(
                    limit, percent, reading.metrics[name], timed.calls, slow_calls
                )
                if check.verdict == "ok" and timed.queue_grows:
                    doubt = "queries arrive faster than they are answered, so a longer run would breach it"
                    check = replace(check, verdict="inconclusive", message=f"{limit} is not settled: {doubt}")
                reading.checks[limit] = check
                if check.verdict == "inconclusive":
                    # Each look is a chance of a false verdict, so looks are few: the calls double.
                    lacking = percentiles.calls_needed(percent) - timed.calls
                    more_calls = max(
                        more_calls, min(lacking + 5, timed.calls * 4) if lacking > 0 else timed.calls
                    )
            elif name in reading.metrics:
                reading.checks[limit] = limits.judge(limit, reading.metrics[name])
        return more_calls * timed.seconds / timed.calls


def _summary(engine: LoadedEngine, seconds: float) -> dict[str, float]:
    figures = engine.figures(seconds)
    if not figures.get("mean_ms", 0) > 0:
        raise EngineError(f"The tool behind {engine.title} gave no mean time, only {figures}.")
    return {"qps": engine.batch * 1e3 / figures["mean_ms"], **figures}
