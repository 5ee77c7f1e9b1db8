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
from pytest_infer.measure import sustained, timing
from pytest_infer.measure.batches import DESCRIBED_BATCHES, FEWEST_BATCHES, TimedInputs, bytes_of
from pytest_infer.measure.timing import Latencies, Timing, TrafficTiming
from pytest_infer.measure.timing_plan import NO_GOAL, Goal
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import BatchShapes, RawTimings, Timings
from pytest_infer.results.metrics import STAGES, SUSTAINED
from pytest_infer.settings import Settings

_MIN_CALLS = 5
# A run that was asked for 10 s may add up to slightly less.
_CLOCK_SLACK = 0.99
# After this many passes over the inputs, a part of one more moves no percentile by much.
_PASSES = 10
# Each stream warms up every shape, so fewer serve under load.
_SHAPES_UNDER_LOAD = 32


@dataclass(frozen=True)
class BenchmarkPlan:
    """The `TimingPlan` of one `infer.benchmark()`."""

    inputs: TimedInputs
    settings: Settings
    progress: Callable[[str], None]
    label: str = ""
    traffic: Traffic | None = None
    is_brief: bool = False
    """True for the other side of a paired check, whose memory and load count, and hardly its speed."""

    @property
    def batches(self) -> Sequence[Arrays]:
        return self.inputs.batches

    @property
    def names(self) -> Sequence[str]:
        return self.inputs.names

    @property
    def inputs_mb(self) -> float:
        return sum(map(bytes_of, self.batches[:FEWEST_BATCHES])) / 1e6

    @property
    def cycle(self) -> Sequence[Arrays]:
        """The batches that the timing loop goes through."""
        if self.traffic and len(timing.distinct_shapes(self.batches)) > _SHAPES_UNDER_LOAD:
            return self.batches[:_SHAPES_UNDER_LOAD]
        return [*self.batches, *self.inputs.further]

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        shapes = timing.shapes_of(self.batches[:DESCRIBED_BATCHES])
        if self.is_brief:
            return self._briefly(engine, shapes)
        unchecked = self._check_outputs(engine)
        meter = engine.watch_power()
        least_s = self.settings.duration_s
        if meter and meter[1] <= self.settings.max_duration_s:
            least_s = max(least_s, meter[1])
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
            timed.extend(least_s)
            metrics = {"qps": engine.batch * timed.calls / timed.wall_s, "calls": timed.calls}
            measured = replace(measured, metrics=_with_energy(metrics | engine.traffic_usage()))
        else:
            measured = self._time_calls(measured, engine, goal, least_s)
        measured = replace(measured, notes=[*measured.notes, *_sensor_notes(measured, meter)])
        if self.traffic:
            engine.close_streams()
        finite = engine.finite_batches()
        # Outputs are checked before the timed calls and after them. The loop checks those of long calls.
        for index in sorted(unchecked - set(finite)) or ([] if finite else [0]):
            engine.run(self.batches[index])
        return measured

    def _briefly(self, engine: LoadedEngine, shapes: Sequence[BatchShapes]) -> Timings:
        """Makes one call, on the largest batch. So few calls can show no leak, which stands as none."""
        if "first_ms" not in engine.usage():
            engine.run(self.batches[0])
        engine.prepare(self.batches[:FEWEST_BATCHES], self.inputs.largest)
        largest = 0 if self.inputs.largest is None else len(self.batches[:FEWEST_BATCHES])
        call_ms = int(engine.warm_up(0, largest)["latencies_ns"][0]) / 1e6
        metrics = {"qps": engine.batch * 1e3 / call_ms, "calls": 1} | engine.usage()
        return Timings(
            operation="benchmark",
            label=self.label,
            timed_on=timed_on.describe(shapes, ""),
            shapes=timed_on.distinct(shapes),
            metrics=metrics | ({"rss_growth_mb": 0} if "peak_rss_mb" in metrics else {}),
        )

    def _check_outputs(self, engine: LoadedEngine) -> set[int]:
        """Runs the first batches and the largest, and hands all over. Returns those left to check."""
        self.progress("warming up")
        batches = self.batches[: 1 if engine.self_timed else FEWEST_BATCHES]
        one_shape, unchecked = len(timing.distinct_shapes(batches)) == 1, set[int]()
        for index, inputs in enumerate(batches):
            start_ns = time.perf_counter_ns()
            engine.run(inputs)
            if index and one_shape and time.perf_counter_ns() - start_ns >= LONG_CALL_NS:
                unchecked = set(range(index + 1, len(batches)))
                break
        if self.inputs.largest is not None and not engine.self_timed:
            engine.run(self.inputs.largest)
        engine.prepare(
            *((self.batches[:1], None) if engine.self_timed else (self.cycle, self.inputs.largest))
        )
        return unchecked

    def _warm_up(self, engine: LoadedEngine) -> list[str]:
        """Warms the engine up, and returns a note if its timings did not settle."""
        if engine.self_timed:
            return []
        # The engine warms up each later shape when its turn comes.
        shapes = timing.distinct_shapes(self.batches[:FEWEST_BATCHES])
        is_fixed = engine.has_fixed_kernels and self.settings.threads == 1
        if timing.warm_up(
            engine, shapes, max(self.settings.max_duration_s / 2, 1), has_fixed_kernels=is_fixed
        ):
            return []
        return ["timings had not settled when warm-up ended; raise --infer-max-duration"]

    def _under_load(self, engine: LoadedEngine, traffic: Traffic) -> TrafficTiming:
        samples = engine.batch * traffic.calls_per_query(engine.batch)
        return TrafficTiming(engine, samples, self.progress, partial(engine.time_traffic, traffic))

    def _time_calls(self, measured: Timings, engine: LoadedEngine, goal: Goal, least_s: float) -> Timings:
        timed = self._first_calls(engine, least_s)
        is_sequential = not (self.traffic or engine.self_timed)
        largest_ms = 0.0
        was_timed = timed.calls >= 2 * len(self.cycle) and any(
            each is self.inputs.largest for each in self.cycle
        )
        if is_sequential and self.inputs.largest is not None and not was_timed:
            largest_ms = engine.time_net(1, len(self.cycle))[0] / 1e6
        usage = engine.traffic_usage if self.traffic else engine.usage
        while True:
            metrics = _with_energy(timed.metrics() | usage() | goal.metrics({"": timed.latencies_ns}))
            metrics["max_ms"] = max(metrics["max_ms"], largest_ms)
            raw = RawTimings(
                series_ns={"": timed.latencies_ns},
                net_latencies_ns=timed.net_ns.tolist() if len(timed.net_ns) == timed.calls else (),
                cycle=(timed.dropped, len(self.cycle)) if is_sequential else None,
                queue_grows=timed.queue_grows,
            )
            measured = replace(measured, metrics=metrics, raw=raw)
            # A server's QPS is only the rate at which queries came.
            if timed.seconds >= sustained.LEAST_S * _CLOCK_SLACK and measured.scenario != "server":
                measured = _with_sustained(measured, timed.latencies_ns, timed.seconds)
            if len(timed.net_ns):
                net = _without_waits(measured, timed, goal, largest_ms)
                measured = replace(measured, raw=replace(measured.raw, without_waits=net))
            if is_sequential and not len(timed.net_ns) and goal.needs_net_times(measured):
                engine.watch_waits()
                timed.extend(self.settings.duration_s)
            elif (more_s := goal.more_seconds(measured, timed.seconds, self.settings.max_duration_s)) > 0:
                timed.extend(more_s)
            else:
                return replace(measured, quantiles_ms={"": timed.quantiles_ms()})

    def _first_calls(self, engine: LoadedEngine, least_s: float) -> Timing:
        """Times for the least duration, and on enough of the batches to stand for them all."""
        max_s = self.settings.max_duration_s
        is_uneven = self.inputs.largest is not None and not engine.self_timed
        timed = (
            self._under_load(engine, self.traffic)
            if self.traffic
            else Timing(engine, engine.batch, self.progress, one_block=engine.self_timed)
        )
        uneven_calls = min(len(self.batches), DESCRIBED_BATCHES) if is_uneven else 0
        while (
            timed.seconds < least_s
            or not timed.calls
            or (timed.calls < _MIN_CALLS and timed.seconds < max_s)
            or (timed.calls < uneven_calls and timed.seconds < max_s / 4)
        ):
            timed.extend(least_s - timed.seconds)
            # Where inputs differ in size, a slow call is no sign of a cold one.
            if not is_uneven:
                timed.drop_cold_start()
        count = len(self.batches)
        if self.inputs.is_given and not (self.traffic or engine.self_timed) and timed.calls < _PASSES * count:
            # The user's list may be sorted, so a part of a pass would not stand for it.
            calls = -(-timed.calls // count) * count
            while timed.calls < calls and timed.seconds < max_s:
                fastest_s = int(timed.latencies_ns.min()) / 1e9 if timed.calls >= count else 0
                timed.extend((calls - timed.calls - 1) * fastest_s)
        return timed


def _without_waits(measured: Timings, timed: Timing, goal: Goal, largest_ms: float) -> Timings:
    # The calling thread's waits are known call by call. Those of all threads are known only as a share.
    wall, unhindered = measured.metrics, 1 - measured.metrics.get("cpu_wait", 0)
    net = timing.latency_metrics(timed.net_ns) | goal.metrics({"": timed.net_ns})
    net |= {name: wall[name] * unhindered for name in ("mean_ms", *STAGES) if name in wall}
    net |= {"qps": wall["qps"] / unhindered, "max_ms": max(net["max_ms"], largest_ms)}
    found = replace(measured, metrics=net, raw=RawTimings(series_ns={"": timed.net_ns}))
    if SUSTAINED not in wall:
        return found
    net[SUSTAINED] = wall[SUSTAINED] * sustained.gain_without_waits(timed.latencies_ns, timed.net_ns)
    return replace(found, metrics=net, raw=replace(found.raw, has_fallen=measured.raw.has_fallen))


def _with_sustained(measured: Timings, latencies_ns: Latencies, seconds: float) -> Timings:
    qps = measured.metrics["qps"]
    return replace(
        measured,
        metrics={**measured.metrics, SUSTAINED: sustained.sustained_qps(latencies_ns, qps)},
        qps_over_time=sustained.over_time(latencies_ns, qps, seconds),
        raw=replace(measured.raw, has_fallen=sustained.has_fallen(latencies_ns, qps)),
    )


def _with_energy(metrics: dict[str, float]) -> dict[str, float]:
    return metrics | (
        {"energy_mj": 1e3 * metrics["power_w"] / metrics["qps"]} if "power_w" in metrics else {}
    )


def _sensor_notes(measured: Timings, meter: tuple[str, float] | None) -> list[str]:
    notes = ["the device throttled during the benchmark"] if "throttled" in measured.metrics else []
    if meter and "power_w" in measured.metrics:
        notes.append(f"power and energy are {meter[0]}")
    elif meter:
        notes.append(f"no power is given: its sensor needs {meter[1]:g} s of readings, and gave too few")
    return notes


def _summary(engine: LoadedEngine, seconds: float) -> dict[str, float]:
    metrics = engine.summary(seconds)
    if not metrics.get("mean_ms", 0) > 0:
        raise EngineError(f"The tool behind {engine.title} gave no mean time, only {metrics}.")
    return {"qps": engine.batch * 1e3 / metrics["mean_ms"], **metrics}
