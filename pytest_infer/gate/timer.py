"""A test's benchmarks and comparisons, from measuring to the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.baseline import kept_models
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.runner import Rig, Subject, comparable
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate import profiling
from pytest_infer.gate.benchmark import Benchmark, Reading
from pytest_infer.gate.case_engine import CaseEngine
from pytest_infer.gate.compare import Duel
from pytest_infer.gate.metrics import Comparison, HostComparison, HostMetrics, Metrics
from pytest_infer.gate.recorder import Ledger
from pytest_infer.measure import timing
from pytest_infer.results import layer_changes
from pytest_infer.verdicts import paired


class Timer:
    def __init__(self, rig: Rig, ledger: Ledger, own: CaseEngine, staging: Path | None) -> None:
        self._rig = rig
        self._ledger = ledger
        self._result = ledger.result
        self._own = own
        self._staging = staging

    def benchmark(self, inputs: object, traffic: Traffic | None, prefix: str) -> Metrics:
        own, result = self._own, self._result
        self._ledger.require_new([prefix + "qps"])
        batches = self._rig.timing_inputs(own.get(), own.subject.model, inputs)
        emulated = result.source == "emulated"
        limits = () if emulated else self._ledger.limits
        benchmark = Benchmark(batches, limits, prefix, self._rig.settings, self._rig.progress, traffic)
        reading = benchmark.run(own.get(), own.reload)
        values = self._ledger.enter(reading.metrics, prefix)
        self._ledger.settle(reading.checks)
        result.note(*reading.notes)
        if not any(batches):
            result.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
        percentile_ms = reading.timing.percentile_ms if reading.timing else None
        if emulated:
            if regression := self._ledger.regression:
                regression.leave_unjudged(prefix + "qps", "checks on timings need the real device")
            return HostMetrics(values, percentile_ms)
        result.timed_on[prefix] = timing.describe_shapes(batches) + (f", {traffic}" if traffic else "")
        if reading.timing:
            result.quantiles_ms[prefix] = reading.timing.quantiles_ms()
        if traffic:
            result.note(f"{prefix}qps and its latencies are under load: {traffic}")
        self._hold_against_baseline(prefix, batches, reading, replace(benchmark, limits=()))
        return Metrics(values, percentile_ms)

    def _hold_against_baseline(
        self, prefix: str, batches: Sequence[Arrays], reading: Reading, again: Benchmark
    ) -> None:
        own, regression = self._own, self._ledger.regression
        if self._result.source == "estimated":
            if regression:
                regression.check_once(prefix)
            return
        self._result.model_sha256 = own.sha256
        if self._staging and own.sha256:
            kept_models.stage(self._staging, own.build.path, own.sha256)
        if regression:
            regression.check_paired(prefix, own, batches, reading)
            regression.check_stored(prefix, reading, lambda: again.read(own.reload()))

    def compare(self, variant: Subject, inputs: object, prefix: str, *, by_layer: bool) -> Comparison:
        own, source = self._own, self._result.source
        self._ledger.require_new([prefix + "speedup"])
        batches = self._rig.timing_inputs(own.get(), own.subject.model, inputs)
        emulated, other_source = source == "emulated", self._rig.seat.source(variant.backend)
        if other_source == "emulated" and not emulated:
            raise Unsupported(
                f"Backend {variant.backend} is emulated, so there is no timing to compare with."
            )
        if other_source != source and not emulated:
            raise InputError(
                f"This case's timings are {source} and those of {variant} are {other_source}, so they "
                "cannot be compared. Give compare() a variant on a backend of the same kind."
            )
        own.unload()
        names = [] if emulated else [prefix + name for name in ("speedup", "speedup_low", "speedup_high")]
        limits = [limit for limit in self._ledger.limits if limit.metric in names]
        changes: list[layer_changes.LayerChange] = []
        with comparable(variant):
            other = self._rig.build(variant)
            duel = Duel(self._rig, own.build, other, batches)
            seen = duel.estimate(limits)
            if by_layer and not emulated:
                changes = profiling.changes(self._rig, own.build, other, batches[0])
        self._result.note(*duel.notes)
        if lines := layer_changes.describe(changes):
            self._result.note(f"against {variant}: {'; '.join(lines)}")
        doubtful = [limit for limit in limits if limit.metric == names[0] and paired.straddles(limit, seen)]
        self._ledger.settle({limit: paired.unsettled_speedup(limit, seen) for limit in doubtful})
        values = self._ledger.enter(paired.speedups(seen), prefix)
        return HostComparison(values) if emulated else Comparison(values, changes)
