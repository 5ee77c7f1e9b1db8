"""Pairs two builds, for a paired check or for `compare()`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence

from pytest_infer.backends import registry
from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.info import Takes
from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.measure import timing
from pytest_infer.measure.batches import DESCRIBED_BATCHES, FEWEST_BATCHES
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.measure.capacity_plan import CapacityPlan
from pytest_infer.measure.paired.calls import Calls
from pytest_infer.measure.paired.pair import Pair
from pytest_infer.measure.paired.pairing import OTHER, Pairing
from pytest_infer.measure.paired.tokens import Requests
from pytest_infer.measure.paired.totals import SlowerInput, strata
from pytest_infer.measure.paired.traffic import Arrivals, Capacities, Throughput, UnderLoad
from pytest_infer.measure.prompts import Prompts, texts_in
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.results.measurement import RawTimings, Timings

_DATA_DEPENDENT = {"If", "Loop", "Scan", "NonMaxSuppression", "NonZero", "Compress", "Unique"}

BothSides = tuple[Sequence[Arrays], Sequence[Arrays]]
"""The candidate's inputs, then the other side's."""


class PairedBuilds:
    """The candidate's build and another, timed against each other on fresh pairs of loads.

    Get one from `on_batches`, `under_load` or `on_prompts`, and close it afterwards.
    """

    def __init__(
        self,
        runner: Runner,
        other: Build,
        batches: BothSides,
        workload: Calls | Requests | UnderLoad,
        prepare: Callable[[LoadedEngine, Sequence[Arrays]], object],
        *,
        reuses_engine: bool = False,
    ) -> None:
        self.runner, self.batches = runner, batches
        self.builds = (runner.own_build, other)
        self.other_runtime: dict[str, str] = {}
        self._workload, self._prepare = workload, prepare
        if not reuses_engine:
            runner.unload()
        self._pairing: Pairing[LoadedEngine] = Pairing(
            self._load,
            workload,
            runner.settings.max_duration_s,
            loaded=runner.engine() if reuses_engine else None,
            keeps_loads=_are_running(self.builds),
        )

    @classmethod
    def on_batches(
        cls,
        runner: Runner,
        other: Build,
        batches: BothSides,
        own: RawTimings | None = None,
        *,
        is_warm: bool = False,
    ) -> PairedBuilds:
        """Pairs calls. `own` is the candidate's benchmark on these, whose engine may still be warm."""
        warm_call_ns = (
            statistics.median(own.net_latencies_ns) if own and is_warm and own.net_latencies_ns else 0
        )
        builds, count = (runner.own_build, other), min(map(len, batches))
        shapes = sorted({index for side in batches for index in timing.distinct_shapes(side[:count])})
        computes_only = all(_computes_only(runner, build) for build in builds)
        are_files = not any(build.has_code for build in builds)
        # Code, a device or another shape may go on getting faster, which would favour the side that is warm.
        reuse = computes_only and are_files and len(shapes) == 1 and warm_call_ns >= LONG_CALL_NS
        threads = runner.settings.threads
        are_alike = count == 1 or (len(shapes) == 1 and all(map(_costs_the_same_on_any_input, builds)))
        counts = {} if are_alike else _counts(batches[0][:count], own)
        calls = Calls(
            count, shapes, threads, computes_only, are_files, warm_call_ns if reuse else 0.0, counts
        )
        return cls(runner, other, batches, calls, _prepare_batches, reuses_engine=reuse)

    @classmethod
    def under_load(
        cls, runner: Runner, other: Build, batches: BothSides, plan: BenchmarkPlan, own: Timings
    ) -> PairedBuilds:
        """Pairs queries under the load of `plan`. `own` is what that gave on the candidate."""
        traffic, per_s = plan.traffic, own.metrics["qps"] / runner.spec.batch
        assert traffic
        streams, per_s = own.raw.saturated or (traffic.streams, traffic.queries_per_s or per_s)
        # The first few batches stand for all, and each pair of loads has to time them.
        fewest = FEWEST_BATCHES if len(timing.distinct_shapes(batches[0])) == 1 else 2 * DESCRIBED_BATCHES
        count = min(len(plan.cycle), *map(len, batches), max(fewest, round(per_s / 2)))
        workload: UnderLoad
        if isinstance(plan, CapacityPlan):
            workload = Capacities(count, streams, per_s, plan.bound)
        else:
            workload = (Arrivals if traffic.queries_per_s else Throughput)(
                count, streams, per_s, least_s=runner.settings.duration_s
            )
        return cls(runner, other, (batches[0][:count], batches[1][:count]), workload, _prepare_batches)

    @classmethod
    def on_prompts(
        cls, runner: Runner, other: Build, prompts: Prompts, others: Sequence[Arrays] | None = None
    ) -> PairedBuilds:
        """Pairs generations. `others` are the other side's own prompts, if it has as many of its own."""
        are_servers = _are_running((runner.own_build, other))
        requests = Requests(list(map(len, prompts.texts)), prompts.max_tokens, prompts.streams, are_servers)
        return cls(
            runner,
            other,
            (prompts.batches, others or prompts.batches),
            requests,
            lambda engine, batches: engine.prepare_prompts(texts_in(batches), prompts.max_tokens),
        )

    def pair(self, min_calls: int = 0) -> dict[str, Pair]:
        return self._pairing.pair(min_calls)

    def close(self) -> None:
        self._pairing.close()

    @property
    def elapsed_s(self) -> float:
        return self._pairing.elapsed_s

    @property
    def in_bursts(self) -> bool:
        return isinstance(self._workload, Requests) and self._workload.in_bursts

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._pairing.alternating:
            notes.append(
                "the two engines did not run side by side, so their loads alternated, which is less precise"
            )
        return notes

    def slower_inputs(self, series: str) -> list[SlowerInput]:
        """Those behind a slowdown in one series, if only some are."""
        totals = None if isinstance(self._workload, UnderLoad) else self._workload.totals.get(series)
        return totals.slower() if totals else []

    def warm_engine(self, side: int) -> tuple[LoadedEngine, float] | None:
        """A side's engine of the last pair and its typical call in ns, if it is still loaded."""
        engine = self._pairing.engines.get(side)
        call_ns = self._workload.calls_ns[side] if isinstance(self._workload, Calls) else 0
        return (engine, call_ns) if engine and call_ns and not engine.closed else None

    def _load(self, side: int) -> LoadedEngine:
        engine = self.runner.load_afresh(self.builds[side])
        if side == OTHER:
            self.other_runtime = dict(engine.info.runtime)
        self._prepare(engine, self.batches[side])
        return engine


def _are_running(builds: Sequence[Build]) -> bool:
    """True for servers that someone else started, which a new load does not start again."""
    return all(build.is_server and not build.is_service for build in builds)


def _prepare_batches(engine: LoadedEngine, given: Sequence[Arrays]) -> None:
    batches = [bind_batch(inputs, engine.info.inputs) for inputs in given]
    # The first call is slow, and it also shows a side that gives NaN.
    engine.run(batches[0])
    engine.prepare(batches)


def _counts(batches: Sequence[Arrays], own: RawTimings | None) -> Mapping[int, float]:
    """The batches to pair, each with how many it stands for."""
    shapes = [str(each) for each in timing.shapes_of(batches)]
    found = (
        strata(own.net_latencies_ns or own.series_ns[""].tolist(), own.cycle, shapes)
        if own and own.cycle
        else {}
    )
    first = batches[: DESCRIBED_BATCHES if len(set(shapes)) > 1 else FEWEST_BATCHES]
    return found if len(found) > 1 else dict.fromkeys(range(len(first)), 1)


def _costs_the_same_on_any_input(build: Build) -> bool:
    """True for an ONNX graph with no branch, loop or selection, whose work goes by its shapes alone."""
    graph = None if build.has_code else build.onnx_file()
    outline = read_outline(graph) if graph else None
    return outline is not None and not outline.operators & _DATA_DEPENDENT


def _computes_only(runner: Runner, build: Build) -> bool:
    """True for a built-in runtime on the CPU. A user's code may poll a clock, which looks like computing."""
    backend = runner.allocator.stand_in(build.spec.backend)
    on_cpu = runner.session.inventory.backend(backend).device_kind == "cpu"
    ours = registry.info(backend).takes not in (Takes.CODE, Takes.SERVICE, Takes.UNKNOWN)
    return on_cpu and ours and not build.spec.model.pipeline and runner.session.has_linux_children
