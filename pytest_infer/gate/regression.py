"""Holds one case against its entry in the baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.baseline import kept_models
from pytest_infer.baseline.store import Baseline
from pytest_infer.engine.runner import Build, Rig
from pytest_infer.errors import InferError, InputError, Unsupported
from pytest_infer.gate import profiling
from pytest_infer.gate.benchmark import Reading
from pytest_infer.gate.case_engine import CaseEngine
from pytest_infer.gate.compare import Duel
from pytest_infer.measure.pairing import stall_spacing
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import UNSETTLED, Check, Result
from pytest_infer.verdicts import intervals, paired, saved, scores, stored
from pytest_infer.verdicts.differences import differences

_STORED_LOADS = 3
_STALE_GAIN = 0.25


class Regression:
    def __init__(self, rig: Rig, baseline: Baseline, result: Result) -> None:
        self._rig = rig
        self._settings = rig.settings
        self._baseline = baseline
        self._result = result
        self._runtime_judged = False

    @property
    def _entry(self) -> Result | None:
        """Looked up late, since a log can change what the case is."""
        return self._baseline.entry_for(self._result)

    def leave_unjudged(self, metric: str, reason: str) -> None:
        self._result.checks.append(Check(metric=metric, kind="stored", verdict="unjudged", message=reason))

    def _unlike(self, metric: str) -> bool:
        """Marks a metric unjudged if the baseline has this case only from another source."""
        unlike = self._entry is None and self._baseline.knows(self._result)
        if unlike:
            reason = f"this row is {self._result.source}, and the baseline's is not"
            if self._baseline.namesakes(self._result):
                reason = "the baseline has this test for other models, precisions or batch sizes only"
            self.leave_unjudged(metric, reason)
        return unlike

    def check_scores(self, metrics: Sequence[str], sample_ids: Callable[[], Sequence[str]] = tuple) -> None:
        for metric in metrics:
            if self._result.better.get(metric) in ("higher", "lower") and not self._unlike(metric):
                entry = self._entry or Result(id="")
                tolerance = self._settings.accuracy_tolerance
                self._result.checks.append(scores.check(metric, self._result, entry, tolerance, sample_ids))

    def check_once(self, prefix: str) -> None:
        """The stored check of figures that cannot be taken again."""
        if self._unlike(prefix + "qps"):
            return
        entry = self._entry or Result(id="")
        self._add_stored(saved.timings(prefix, self._result, entry, self._settings.stored_tolerance))

    def check_stored(self, prefix: str, reading: Reading, measure_again: Callable[[], Reading]) -> None:
        result, entry, name = self._result, self._entry, prefix + "qps"
        if self._unlike(name):
            return
        if entry is None or prefix not in entry.timed_on:
            result.checks.append(Check(metric=name, kind="stored", verdict="new"))
            return
        if reason := saved.unlike_conditions(prefix, result, entry):
            self.leave_unjudged(name, reason)
            return
        tolerance = self._settings.stored_tolerance
        if tolerance is None:
            tolerance = stored.default_tolerance(entry.history.get(name, ()))
        loads = [_stored_checks(prefix, reading, entry, tolerance)]
        decided = any(check.kind == "paired" and check.verdict == "regressed" for check in result.checks)
        while True:
            checks = [stored.overall(each) for each in zip(*loads, strict=True)]
            if len(loads) == _STORED_LOADS or all(check.verdict != "regressed" for check in checks):
                break
            if decided:
                # The case has failed already, so a suspicion is not worth the time that confirming takes.
                checks = [check for check in checks if check.verdict != "regressed"]
                break
            loads.append(_stored_checks(prefix, measure_again(), entry, tolerance))
        self._add_stored(checks)

    def _add_stored(self, checks: Sequence[Check]) -> None:
        # A busy machine leaves a check open too, and that must not fail a build.
        self._runtime_judged |= any(check.verdict not in ("unjudged", "new") for check in checks)
        self._add(checks)

    def check_paired(self, prefix: str, own: CaseEngine, batches: Sequence[Arrays], reading: Reading) -> None:
        if self._entry is None or prefix not in self._entry.timed_on:
            return
        if (other := self._other_side(prefix, own.build, self._entry)) is None:
            return
        spacing, tolerances = 0, paired.tolerances(self._settings)
        if own.get().summarises:
            tolerances = {"qps": tolerances["qps"]}
        elif reading.timing:
            spacing = stall_spacing(reading.timing.latencies_ns, partial(own.get().time_net, only=0))
        own.unload()
        duel = Duel(self._rig, own.build, other, batches, spacing)
        try:
            findings = intervals.settle(duel.pairs(spare=intervals.MIN_PAIRS), tolerances)
        except (InputError, Unsupported) as error:
            self._unpaired(prefix, f"the baseline's model cannot run this case. {error}")
            return
        self._result.note(*duel.notes)
        self._runtime_judged |= duel.other_runtime != self._result.runtime
        if other.python and (changed := differences(duel.other_runtime, self._entry.runtime)):
            self._result.note(f"--infer-baseline-python is not the baseline's own runtime: {changed}")
        checks = [paired.check(metric, prefix, findings[metric], each) for metric, each in tolerances.items()]
        # Pairing stops at the first regression, which leaves the other metrics open for no fault of theirs.
        if red := next((check for check in checks if check.verdict == "regressed"), None):
            blame = self._blame(own.build, other, batches[0], self._entry) if red is checks[0] else []
            explained = replace(red, message="\n  ".join([str(red.message), *blame]))
            checks = [explained if each is red else each for each in checks if each.verdict != "inconclusive"]
        self._add(checks)

    def _blame(self, today: Build, other: Build, inputs: Arrays, entry: Result) -> list[str]:
        """Lines on the layers behind a slowdown. Whatever goes wrong here must not hide the slowdown."""
        lines = []
        with suppress(InferError):
            lines = layer_changes.describe(profiling.changes(self._rig, today, other, inputs))
        if moved := {
            name: why for name, why in self._result.fallbacks.items() if name not in entry.fallbacks
        }:
            lines.append(f"newly off the device: {listed_fallbacks(moved)}")
        return ["The layers behind it, largest first:", *(f"  {line}" for line in lines)] if lines else []

    def _other_side(self, prefix: str, today: Build, entry: Result) -> Build | None:
        python = self._settings.baseline_python
        path: Path | None = today.path
        if not is_code(today.path) and entry.model_sha256 != self._result.model_sha256:
            path = self._baseline.model_of(entry)
        elif not is_code(today.path):
            # Not needed today, but damage should not wait for the day that it is.
            kept_models.find(self._baseline.models, str(entry.model_sha256))
        elif python is None:
            self._result.note("a .py model is not kept, so it is paired only with --infer-baseline-python")
            return None
        if path is None:
            self._unpaired(prefix, f"the baseline's model is not in {self._baseline.models}")
            return None
        if path == today.path and entry.options == self._result.options and python is None:
            self._result.note("not paired: the model, options and interpreter are the baseline's")
            return None
        subject = replace(today.subject, options=entry.options)
        return Build(subject, path, python=str(python) if python else None, owner="the baseline's ")

    def _unpaired(self, prefix: str, reason: str) -> None:
        self._add(
            [Check(metric=prefix + "qps", kind="paired", verdict="unjudged", message=f"not paired: {reason}")]
        )

    def _add(self, checks: Sequence[Check]) -> None:
        self._result.checks += checks
        for check in checks:
            if (
                check.verdict == "improved"
                and check.metric.endswith("qps")
                and (check.change or 0) > _STALE_GAIN
            ):
                self._result.note(
                    "the baseline is stale: this is far faster, so a large slowdown would now pass. "
                    "Renew it with --infer-save-baseline"
                )

    def finish(self) -> None:
        result, entry = self._result, self._entry
        if entry is None:
            return
        self._fail_unseen_runtime(result, entry)
        for name in entry.gated_scores + [prefix + "qps" for prefix in entry.timed_on]:
            if name not in result.metrics:
                self.leave_unjudged(name, f"the baseline has {name}, and the test did not measure it")

    def _fail_unseen_runtime(self, result: Result, entry: Result) -> None:
        """Fails a change of runtime that no check could see."""
        if result.source in ("imported", "estimated") or not result.runtime:
            return
        compared = [
            check
            for check in result.checks
            if check.kind != "limit" and check.verdict != "new" and not result.is_hosts_own(check.metric)
        ]
        timed = result.timed_on.keys() & entry.timed_on.keys()
        judged = self._runtime_judged if timed else any(check.verdict not in UNSETTLED for check in compared)
        if compared and not judged and (changed := differences(result.runtime, entry.runtime)):
            message = (
                f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
                "--infer-baseline-python=PATH, an interpreter with the baseline's runtime, or accept the "
                "change with --infer-save-baseline alone."
            )
            result.checks.append(Check(metric="runtime", kind="stored", verdict="regressed", message=message))


def _stored_checks(prefix: str, reading: Reading, entry: Result, tolerance: float) -> list[Check]:
    before = entry.timings(prefix)
    if stored.is_server(entry.timed_on[prefix], reading.metrics, before):
        return [stored.check_server(prefix, reading.metrics, before, tolerance)]
    checks = [stored.check_qps(prefix, reading.metrics, before, tolerance)]
    if "p99_ms" in before and reading.timing:
        checks.append(
            stored.check_tail(prefix, reading.metrics, before, tolerance, reading.timing.calls_slower_than)
        )
    return checks
