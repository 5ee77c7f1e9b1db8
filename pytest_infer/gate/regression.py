"""Holds one case against its entry in the baseline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_infer.assets import kept_models
from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate.benchmark import Reading
from pytest_infer.gate.case_engine import CaseEngine
from pytest_infer.gate.duel import Duel
from pytest_infer.gate.rig import Build, Rig
from pytest_infer.measure.pairing import stall_spacing
from pytest_infer.results import UNSETTLED, Check, Result
from pytest_infer.verdicts import intervals, paired, scores, stored
from pytest_infer.verdicts.baseline import Baseline
from pytest_infer.verdicts.fingerprints import differences

_STORED_LOADS = 3
_STALE_GAIN = 0.25


class Regression:
    def __init__(self, rig: Rig, baseline: Baseline, result: Result) -> None:
        self._rig = rig
        self._settings = rig.settings
        self._baseline = baseline
        self._result = result
        self._entry = baseline.entries.get(result.key)
        self._runtime_judged = False

    def leave_unjudged(self, metric: str, reason: str) -> None:
        self._result.checks.append(Check(metric=metric, kind="stored", verdict="unjudged", message=reason))

    def _unlike(self, metric: str) -> bool:
        """Marks a metric unjudged if the baseline has this case only from another source."""
        unlike = self._entry is None and self._baseline.knows(self._result)
        if unlike:
            self.leave_unjudged(metric, f"this row is {self._result.source}, and the baseline's is not")
        return unlike

    def check_scores(self, metrics: Sequence[str], sample_ids: Callable[[], Sequence[str]] = tuple) -> None:
        for metric in metrics:
            if self._result.better.get(metric) in ("higher", "lower") and not self._unlike(metric):
                saved = self._entry or Result(id="")
                tolerance = self._settings.accuracy_tolerance
                self._result.checks.append(scores.check(metric, self._result, saved, tolerance, sample_ids))

    def check_stored(self, prefix: str, reading: Reading, measure_again: Callable[[], Reading]) -> None:
        result, entry, name = self._result, self._entry, prefix + "qps"
        if self._unlike(name):
            return
        if entry is None or prefix not in entry.timed_on:
            result.checks.append(Check(metric=name, kind="stored", verdict="new"))
            return
        if changed := differences(_conditions(result, prefix), _conditions(entry, prefix)):
            self.leave_unjudged(
                name, f"stored timings are not compared, since they were taken otherwise: {changed}"
            )
            return
        tolerance = self._settings.stored_tolerance
        if tolerance is None:
            tolerance = stored.default_tolerance(entry.history.get(name, ()))
        saved = entry.timings(prefix)
        loads = [_stored_checks(prefix, reading, saved, tolerance)]
        decided = any(check.kind == "paired" and check.verdict == "regressed" for check in result.checks)
        while True:
            checks = [stored.overall(each) for each in zip(*loads, strict=True)]
            if len(loads) == _STORED_LOADS or all(check.verdict != "regressed" for check in checks):
                break
            if decided:
                # The case has failed already, so a suspicion is not worth the time that confirming takes.
                checks = [check for check in checks if check.verdict != "regressed"]
                break
            loads.append(_stored_checks(prefix, measure_again(), saved, tolerance))
        self._runtime_judged = True
        self._add(checks)

    def check_paired(self, prefix: str, own: CaseEngine, batches: Sequence[Arrays], reading: Reading) -> None:
        if self._entry is None or prefix not in self._entry.timed_on:
            return
        if (other := self._other_side(prefix, own.build, self._entry)) is None:
            return
        spacing = stall_spacing(reading.timing.latencies_ns, partial(own.get().time_net, only=0))
        own.unload()
        duel = Duel(self._rig, own.build, other, batches, spacing)
        tolerances = paired.tolerances(self._settings)
        try:
            findings = intervals.settle(duel.pairs(), tolerances)
        except (InputError, Unsupported) as error:
            self._unpaired(prefix, f"the baseline's model cannot run this case. {error}")
            return
        self._result.note(*duel.notes)
        self._runtime_judged |= duel.other_runtime != self._result.runtime
        if other.python and (changed := differences(duel.other_runtime, self._entry.runtime)):
            self._result.note(f"--infer-baseline-python is not the baseline's own runtime: {changed}")
        checks = [paired.check(metric, prefix, findings[metric], each) for metric, each in tolerances.items()]
        # Pairing stops at the first regression, which leaves the other metrics open for no fault of theirs.
        red = any(check.verdict == "regressed" for check in checks)
        self._add([check for check in checks if not red or check.verdict != "inconclusive"])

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
        """Fails a change of runtime that no check could see."""
        result = self._result
        if self._entry is None or not result.runtime:
            return
        compared = [check for check in result.checks if check.kind != "limit" and check.verdict != "new"]
        timed = result.timed_on.keys() & self._entry.timed_on.keys()
        judged = self._runtime_judged if timed else any(check.verdict not in UNSETTLED for check in compared)
        if compared and not judged and (changed := differences(result.runtime, self._entry.runtime)):
            message = (
                f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
                "--infer-baseline-python=PATH, an interpreter with the baseline's runtime, or accept the "
                "change with --infer-save-baseline alone."
            )
            result.checks.append(Check(metric="runtime", kind="stored", verdict="regressed", message=message))


def _conditions(result: Result, prefix: str) -> dict[str, object]:
    return {
        **result.machine,
        "threads": result.threads,
        "inputs": result.timed_on[prefix],
    }


def _stored_checks(
    prefix: str, reading: Reading, saved: Mapping[str, float], tolerance: float
) -> list[Check]:
    checks = [stored.check_qps(prefix, reading.metrics, saved, tolerance)]
    if "p99_ms" in saved:
        checks.append(
            stored.check_tail(prefix, reading.metrics, saved, tolerance, reading.timing.calls_slower_than)
        )
    return checks
