"""Finds one load's capacity, for `infer.capacity()`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure import timing
from pytest_infer.measure.batches import DESCRIBED_BATCHES
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.measure.capacity import Bound, Search
from pytest_infer.measure.timing_plan import NO_GOAL, Goal
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import RawTimings, Timings

_BUSY_CLIENT = (
    "the client took much of the cores that it shares with the server, so the server alone may have more "
    "capacity; raise threads="
)
_NOT_SHOWN = "no rate had enough queries within the bound to show it; raise --infer-max-duration"


@dataclass(frozen=True, kw_only=True)
class CapacityPlan(BenchmarkPlan):
    """Its label ends in "capacity", which makes `capacity_qps` of its `qps`."""

    bound: Bound

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        assert self.traffic
        self._check_outputs(engine)
        notes, streams, bound = self._warm_up(engine), self.traffic.streams, self.bound
        found = Search(
            engine, bound, len(self.cycle), streams, self.settings.max_duration_s, self.progress
        ).run()
        engine.close_streams()
        engine.run(self.batches[0])
        notes += [_BUSY_CLIENT] if found.is_client_busy and engine.is_server else []
        notes += [] if found.low_per_s else [_NOT_SHOWN]
        rates = {"qps": found.kept_per_s, "qps_low": found.low_per_s, "qps_high": found.high_per_s}
        shapes = timing.shapes_of(self.batches[:DESCRIBED_BATCHES])
        measured = Timings(
            operation="capacity",
            label=self.label,
            metrics={name: engine.batch * per_s for name, per_s in rates.items()},
            timed_on=timed_on.describe(shapes, ", ".join(filter(None, [str(self.traffic), str(bound)]))),
            shapes=timed_on.distinct(shapes),
            curve=[[engine.batch * each.per_s, each.p50_ms, each.tail_ms] for each in found.probes],
            notes=notes,
        )
        saturated = (found.saturating_streams, found.queue.highest_per_s)
        return replace(measured, raw=RawTimings(saturated=saturated))
