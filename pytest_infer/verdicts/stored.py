"""The stored check: the candidate's timings against those that a baseline stored.

Live benchmarks, logs, estimates and the `compare` command all go through `checks`.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_infer.results.measurement import Timings
from pytest_infer.results.metrics import TOKEN_MEDIANS
from pytest_infer.results.schema import Check, Result, Verdict
from pytest_infer.verdicts import percentiles, placement
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.tolerances import (
    Tolerances,
    allowance,
    explained,
    with_noise,
)
from pytest_infer.wording import figure, percent

_FIRST_TOLERANCE = 0.5
# The floor covers machines of one kind that differ. The cap keeps a doubling from ever passing.
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.3, 0.75
_RUNS_FOR_SPREAD = 5
_DEVIATIONS = 4
_MEAN_SUPPORT = 1 / 3
_MIN_TAIL_TOLERANCE = 1.0
BUSY_CPU_WAIT, _CROWDED_CPU_WAIT = 0.01, 0.1
# Less than this in a token's time is the cost of the clock and of Python.
_SHORTEST_CHANGE_MS = 0.02
_ESTIMATED_SIZES = ("sram_kib", "flash_kib", "dram_kib")
# The measures of an undisturbed call, the steadiest first.
_STEADY = {"relative_time": "a call, relative to the core's speed,", "min_ms": "the fastest call"}


def checks(
    measured: Timings, candidate: Result, saved: Result, tolerances: Tolerances, *, resized: bool = False
) -> list[Check]:
    """Judges one benchmark of `candidate`. `measured` is that benchmark, or a repeat of it on a fresh load.

    With `resized`, the model or `preprocess` gave the same samples other shapes, which is no excuse.
    """
    if (metric := measured.speed_metric) is None:
        return []
    name = measured.name(metric)
    if candidate.is_emulator_timing(name):
        return [emulated(name)]
    before = saved.timings.get(measured.label) or Timings(operation=measured.operation)
    added = [new(measured.name(each)) for each in measured.speed_metrics if each not in before.metrics]
    if metric not in before.metrics:
        return added
    if resized:
        before = replace(before, timed_on=measured.timed_on)
    if changed := _changed_conditions(measured, candidate, before, saved):
        found = [
            unjudged(
                name, f"{name} is not compared: the baseline was measured under other conditions: {changed}"
            )
        ]
        return found + _unchanged(measured, candidate, before, saved)
    if min(measured.metrics[metric], before.metrics[metric]) <= 0:
        return [unjudged(name, f"{name} is not above 0, so it cannot be compared")]
    # An estimate has no noise.
    usual = Tolerances.paired if candidate.source == "estimated" else default_tolerance(before.history)

    def allowed(judged: str, side: Tolerances) -> float:
        default = usual if side.stored is None else side.stored
        if judged == "p99_ms":
            default = max(_MIN_TAIL_TOLERANCE, 2 * allowed(metric, side))
        own = side.share_for(measured.name(judged), before.metrics.get(judged), Tolerances.paired) or 0
        if measured.name(judged) in side.accepted and candidate.source == "measured":
            # What a commit accepts was found by pairs, and leaves no room for the noise of a stored value.
            return max(default, (1 + own) * (1 + _MIN_TOLERANCE) - 1)
        # A metric's own tolerance may be as tight as a paired check can bear, so here it can only loosen.
        return max(default, own)

    # The waits of one thread are known exactly. Those of several overlap, and may be overstated.
    knows_waits = candidate.threads == 1 and candidate.source == "measured"

    def sides(judged: str) -> _Sides:
        return _Sides(measured, before.metrics, tolerances.least(partial(allowed, judged)), knows_waits)

    medians = (
        each for each in TOKEN_MEDIANS if each in measured.speed_metrics and each in before.speed_metrics
    )
    found = [sides(each).check_tokens(each) for each in medians if before.metrics[each] > 0] + added
    if metric in TOKEN_MEDIANS:
        return found
    if (server := sides("p50_ms")).is_server:
        return [server.check_server()]
    speed = sides(metric)
    found.insert(0, speed.check_qps() if metric == "qps" else speed.check_lower(metric))
    if "p99_ms" in measured.metrics and before.metrics.get("p99_ms", 0) > 0:
        found.append(sides("p99_ms").check_tail())
    if candidate.source == "estimated":
        sizes = (name for name in _ESTIMATED_SIZES if measured.metrics.get(name) and before.metrics.get(name))
        found += [sides(name).check_lower(name) for name in sizes]
        found = [_of_an_estimate(check, candidate, saved) for check in found]
    return found


def _unchanged(measured: Timings, candidate: Result, before: Timings, saved: Result) -> list[Check]:
    """Where only the machine differs, equal digests show that the speed has not changed."""
    ours, theirs = (
        (row.model_sha256, row.options, row.runtime, row.threads, each.method)
        for row, each in ((candidate, measured), (saved, before))
    )
    if (
        not candidate.model_sha256
        or candidate.pipeline
        or saved.pipeline
        or ours != theirs
        or _is_other_work(measured, before)
    ):
        return []
    names = map(measured.name, measured.speed_metrics)
    return [Check(metric=name, kind="paired", verdict="ok", unchanged=True) for name in names]


def _is_other_work(measured: Timings, before: Timings) -> bool:
    """True if the same samples were given other shapes, as by `preprocess`."""
    return measured.shapes != before.shapes and measured.timed_data == before.timed_data != "given"


def _of_an_estimate(check: Check, candidate: Result, saved: Result) -> Check:
    """Corrects a check of an estimate, to which a layer that moved to the CPU would look like a gain."""
    if (moved := placement.newly_fallen(candidate, saved)) and check.verdict != "regressed":
        if candidate.kind_of(check.metric) == "resource":
            # The check on the time fails the case for those layers.
            reason = "not compared: the estimate leaves out layers that the baseline's has"
            return replace(unjudged(check.metric, reason), excused=True)
        message = (
            f"{check.metric} regressed by an unknown amount: layers have moved to the CPU since the "
            f"baseline, and the estimate leaves them out: {moved}"
        )
        return replace(check, verdict="regressed", change=None, passing=None, message=message)
    is_whole_gain = check.verdict == "improved" and not candidate.fallbacks
    if not moved and len(candidate.fallbacks) < len(saved.fallbacks) and not is_whole_gain:
        return unjudged(
            check.metric, "not compared: the baseline's estimate left out more layers than this one"
        )
    if candidate.has_incomplete_estimate and check.verdict in ("ok", "improved"):
        return replace(check, verdict="ok", change=None)
    return check


def overall(loads: Sequence[Check]) -> Check:
    """One metric over several loads. Noise only slows a model, so one good load clears it."""
    if not_red := [check for check in loads if check.verdict != "regressed"]:
        return min(not_red, key=lambda check: check.verdict == "inconclusive")
    best = min(loads, key=lambda check: abs(check.change or 0))
    return explained(best, [f"It was so on each of {len(loads)} loads."])


def new(metric: str) -> Check:
    return Check(metric=metric, kind="stored", verdict="new")


def unjudged(metric: str, reason: str) -> Check:
    return Check(metric=metric, kind="stored", verdict="unjudged", message=reason)


def emulated(metric: str, reason: str = "checks on timings need the real device") -> Check:
    """A check that emulation rules out. It fails nothing, since the user asked for emulation."""
    return replace(unjudged(metric, reason), excused=True)


def default_tolerance(qps_on_record: Sequence[float]) -> float:
    if len(qps_on_record) < _RUNS_FOR_SPREAD:
        return _FIRST_TOLERANCE
    spread = statistics.stdev(map(math.log, qps_on_record))
    return round(min(_MAX_TOLERANCE, max(_MIN_TOLERANCE, math.expm1(_DEVIATIONS * spread))), 2)


def unhindered_qps(metrics: Mapping[str, float], rate: str = "qps") -> float:
    """A rate without the time that the engine spent ready to run while other work had its cores."""
    return metrics[rate] / (1 - metrics.get("cpu_wait", 0))


def _without_waits(metrics: Mapping[str, float]) -> dict[str, float]:
    """The rate and the fastest call of a machine on which no call may have been left undisturbed."""
    net = {"qps": unhindered_qps(metrics)}
    if "min_ms" in metrics and "mean_ms" in metrics:
        net["min_ms"] = min(metrics["min_ms"], metrics["mean_ms"] * (1 - metrics.get("cpu_wait", 0)))
    return net


def _changed_conditions(measured: Timings, candidate: Result, before: Timings, saved: Result) -> str:
    ours, theirs = (
        {
            **row.machine,
            "batch": row.batch,
            "threads": row.threads,
            "inputs": each.timed_on and each.timed_on.removeprefix(", "),
        }
        for row, each in ((candidate, measured), (saved, before))
    )
    if None in (ours["inputs"], theirs["inputs"]):
        del ours["inputs"], theirs["inputs"]
    if measured.operation == before.operation:
        ours["method"], theirs["method"] = measured.method, before.method
    return differences(ours, theirs)


@dataclass(frozen=True)
class _Sides:
    """Two benchmarks that were measured under the same conditions."""

    measured: Timings
    saved: Mapping[str, float]
    tolerance: float
    knows_waits: bool = False

    @property
    def candidate(self) -> Mapping[str, float]:
        return self.measured.metrics

    @property
    def is_server(self) -> bool:
        return self.measured.scenario == "server" and self._both("p50_ms", "min_ms")

    def check_qps(self) -> Check:
        """Fails if an undisturbed call and the mean both slowed, or if the mean slowed by far more.

        On a shared machine the mean can swing by half for seconds, and an undisturbed call far less. Each
        measure of that call has noise of its own, so all of them must show the slowdown.
        """
        if self.knows_waits and self.saved.get("cpu_wait", 0) >= _CROWDED_CPU_WAIT:
            # A baseline from a busy machine would excuse a slowdown of that size.
            net = replace(self.measured, metrics=_without_waits(self.candidate))
            return replace(self, measured=net, saved=_without_waits(self.saved)).check_qps()
        tolerance = self.tolerance
        mean = unhindered_qps(self.saved) / unhindered_qps(self.candidate) - 1
        raw = self.saved["qps"] / self.candidate["qps"] - 1
        calls = [(self._change(metric), call) for metric, call in _STEADY.items() if self._both(metric)]
        calls = calls or [(mean, "the mean call")]
        (least, least_call), (steadiest, steadiest_call) = min(calls), calls[0]
        passing = max(min(least, mean / _MEAN_SUPPORT), math.sqrt(1 + mean) - 1)
        if passing > tolerance and raw > 0:
            return self._regressed("qps")
        if passing > tolerance:
            doubt = f"{steadiest_call} got slower: the baseline may have been saved on a busy machine"
        elif mean > tolerance:
            doubt = f"{least_call} did not slow by as much"
        elif raw > tolerance:
            doubt = self._busy()
        elif raw > 0 and min(steadiest, mean / _MEAN_SUPPORT) > tolerance:
            doubt = f"{steadiest_call} got much slower, and {least_call} did not"
        else:
            return self._passed("qps", max(steadiest, mean, raw))
        return self._unsettled("qps", f", but {doubt}")

    def check_lower(self, metric: str) -> Check:
        """For the mean of a log that has no throughput, and for an estimated size."""
        change = self._change(metric)
        if change > self.tolerance:
            return self._regressed(metric)
        return self._passed(metric, change)

    def check_server(self) -> Check:
        """Fails if the median and the fastest query both slowed.

        A server's QPS is only the rate at which queries came, and its queue magnifies any noise.
        """
        median, fastest = self._change("p50_ms"), self._change("min_ms")
        if min(median, fastest) > self.tolerance:
            return self._regressed("p50_ms")
        if median > self.tolerance:
            return self._unsettled("p50_ms", ", but the fastest query did not slow by as much")
        return self._passed("p50_ms", max(median, fastest))

    def check_tokens(self, metric: str) -> Check:
        """As `check_qps`, with the median for the mean, and the fastest request for an undisturbed call."""
        fastest_metric = metric.replace("_ms", "_min_ms")
        raw = self._change(metric)
        if abs(self.candidate[metric] - self.saved[metric]) < _SHORTEST_CHANGE_MS:
            return self._check(metric, "ok")
        # Waits for the CPU stretch a whole request, and so the fastest one too.
        unhindered = (1 - self.candidate.get("cpu_wait", 0)) / (1 - self.saved.get("cpu_wait", 0))
        fastest = self._change(fastest_metric) if self._both(fastest_metric) else raw
        median, fastest = (
            (1 + change) * (unhindered if self.knows_waits else min(1, unhindered)) - 1
            for change in (raw, fastest)
        )
        if max(min(fastest, median), math.sqrt(1 + median) - 1) > self.tolerance:
            saved = {**self.saved, metric: self.saved[metric] / max(1, unhindered)}
            return replace(self, saved=saved)._regressed(metric)
        if raw > self.tolerance:
            doubt = (
                self._busy() if median <= self.tolerance else "the fastest request did not slow by as much"
            )
            return self._unsettled(metric, f", but {doubt}")
        return self._passed(metric, max(raw, fastest))

    def check_tail(self) -> Check:
        limit_ms = self.saved["p99_ms"] * (1 + self.tolerance)
        if self.candidate["p99_ms"] <= limit_ms:
            return self._check("p99_ms", "ok")
        calls, cpu_wait = int(self.candidate.get("calls", 0)), self.candidate.get("cpu_wait", 0)
        slow_calls = self.measured.calls_slower_than(limit_ms)
        if slow_calls is None or "mean_ms" not in self.candidate:
            needed = percentiles.calls_needed(99)
            if calls >= needed and cpu_wait < BUSY_CPU_WAIT:
                return self._regressed("p99_ms")
            return self._unsettled("p99_ms", f", but it takes {needed} undisturbed calls to tell")
        count = f", with {slow_calls} of {calls} calls above the {figure(limit_ms)} ms allowed"
        # This many slow calls could come from waits for the CPU alone, so they are not counted.
        forgiven = int(cpu_wait * self.candidate["mean_ms"] * calls / (limit_ms - self.saved["p99_ms"]))
        if percentiles.judge(calls, max(0, slow_calls - forgiven), 99) == "breached":
            return self._regressed("p99_ms", count)
        doubt = self._busy() if forgiven else "that is too few to tell; raise --infer-duration"
        return self._unsettled("p99_ms", f"{count}, but {doubt}")

    def _both(self, *metrics: str) -> bool:
        return all(side.get(metric, 0) > 0 for side in (self.candidate, self.saved) for metric in metrics)

    def _change(self, metric: str) -> float:
        return self.candidate[metric] / self.saved[metric] - 1

    def _values(self, metric: str) -> str:
        values = f"{figure(self.candidate[metric])} against the stored {figure(self.saved[metric])}"
        return f"{values} ({percent(self._change(metric))})"

    def _busy(self) -> str:
        share = self.candidate.get("cpu_wait", 0)
        return f"the machine was busy: the engine waited for its cores {share:.0%} of the time"

    def _passed(self, metric: str, slowdown: float) -> Check:
        return self._check(metric, "improved" if 1 + slowdown < 1 / (1 + self.tolerance) else "ok")

    def _regressed(self, metric: str, details: str = "") -> Check:
        text = f"regressed: {self._values(metric)}{details}, and {allowance(metric, self.tolerance)}."
        return replace(self._check(metric, "regressed", text), passing=with_noise(self._change(metric)))

    def _unsettled(self, metric: str, details: str) -> Check:
        return self._check(metric, "inconclusive", f"is not settled: {self._values(metric)}{details}")

    def _check(self, metric: str, verdict: Verdict, text: str | None = None) -> Check:
        name = self.measured.name(metric)
        return Check(
            metric=name,
            kind="stored",
            verdict=verdict,
            value=self.candidate[metric],
            baseline=self.saved[metric],
            change=self._change(metric),
            tolerance=self.tolerance,
            message=text and f"{name} {text}",
        )
