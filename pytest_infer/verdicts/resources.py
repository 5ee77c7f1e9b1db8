"""Compares a benchmark's memory, leak, load time and first call with the baseline's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_infer.results.measurement import Timings
from pytest_infer.results.metrics import split_label
from pytest_infer.results.schema import Check, Result, Verdict
from pytest_infer.verdicts.tolerances import Tolerances
from pytest_infer.wording import figure, percent, signed


@dataclass(frozen=True)
class _Allowance:
    """A metric regresses when it grows by more than both `share` and `floor`."""

    share: float
    floor: float
    subject: str


PEAK, GROWTH = "peak_rss_mb", "rss_growth_mb"
_IMPORTS = "import_ms"
# Each share is below a doubling, and above what a busy or another machine adds. Less than a floor is
# harmless.
_ALLOWANCES = {
    PEAK: _Allowance(0.3, 64, "the engine's peak memory"),
    GROWTH: _Allowance(1.0, 1, "the memory that the timed calls left behind"),
    "peak_device_mb": _Allowance(0.3, 32, "the engine's peak memory on its device"),
    "load_ms": _Allowance(0.8, 300, "loading"),
    "first_ms": _Allowance(0.8, 100, "the first call"),
}
_MODEL_SIZE = _Allowance(0.3, 1, "the model's files")
# Another CPU makes a runtime choose other kernels, which pack weights differently.
_OTHER_MACHINE_SHARE = 0.75
# Python's own bookkeeping, and that of the timing loop, can take this much.
_HARMLESS_MB_PER_CALL = 1e-4
_MOVED_SHARE = 0.1
# The next run's value will differ a little, so the tolerance that is advised leaves room.
_ADVISED_ROOM = 1.2


def checks(
    loads: Sequence[Timings],
    candidate: Result,
    saved: Result,
    tolerances: Tolerances,
    *,
    other_inputs_mb: float | None = None,
) -> list[Check]:
    """Judges each resource by the best of these loads, since noise only adds to one.

    `other_inputs_mb` is the size of the timed inputs, if they come from other data than the baseline's.
    """
    before = saved.timings.get(loads[0].label)
    if before is None or (candidate.batch, candidate.threads) != (saved.batch, saved.threads):
        return []
    same_machine = candidate.machine == saved.machine
    comparable = {PEAK: True, GROWTH: True, "load_ms": same_machine}
    # Another GPU makes a runtime choose other kernels, whose scratch memory can be of any size.
    comparable["peak_device_mb"] = candidate.machine.get("device") == saved.machine.get("device")
    comparable["first_ms"] = same_machine and other_inputs_mb is None
    found = []
    for metric, allowance in _ALLOWANCES.items():
        name = loads[0].name(metric)
        if not (comparable[metric] and metric in before.metrics):
            continue
        share = allowance.share if same_machine or metric != PEAK else _OTHER_MACHINE_SHARE
        each = []
        for load in (load for load in loads if metric in load.metrics):
            value, baseline, floor = _like_for_like(metric, load, before.metrics)
            # The process holds the timed inputs, and the runtime may hold a copy.
            floor += 2 * (other_inputs_mb or 0) if metric == PEAK else 0
            allowed = _Allowance(share, floor, allowance.subject)
            each.append(_check(name, value, baseline, allowed, tolerances, len(loads)))
        found += sorted(each, key=lambda check: (check.verdict == "regressed", check.value))[:1]
    return found


def model_size(candidate: Result, saved: Result, tolerances: Tolerances) -> list[Check]:
    """Checks the model's size."""
    if any("model_mb" not in each.metrics or "model_mb" in each.scores for each in (candidate, saved)):
        return []
    value, baseline = candidate.metrics["model_mb"], saved.metrics["model_mb"]
    return [_check("model_mb", value, baseline, _MODEL_SIZE, tolerances, 1)]


def moved(check: Check) -> bool:
    """True if a resource that passed changed by enough to be worth a reader's attention."""
    allowance = _ALLOWANCES.get(split_label(check.metric)[1])
    difference = abs((check.value or 0) - (check.baseline or 0))
    return difference > max(_MOVED_SHARE * (check.baseline or 0), allowance.floor / 2 if allowance else 0)


def calls_in(metrics: Mapping[str, float]) -> float:
    """In a generation, each token takes a call of the model."""
    return max(1, metrics.get("calls") or metrics.get("requests", 0) + metrics.get("token_gaps", 0))


def _like_for_like(metric: str, load: Timings, saved: Mapping[str, float]) -> tuple[float, float, float]:
    """Both sides' values and the floor, without what depends on the length or luck of a run."""
    value, baseline, floor = load.metrics[metric], saved[metric], _ALLOWANCES[metric].floor
    if metric == PEAK:
        return value - load.metrics.get(GROWTH, 0), baseline - saved.get(GROWTH, 0), floor
    if metric == GROWTH:
        calls = calls_in(load.metrics)
        return value, baseline * calls / calls_in(saved), floor + _HARMLESS_MB_PER_CALL * calls
    if metric != "load_ms":
        return value, baseline, floor
    own, other = value - load.metrics.get(_IMPORTS, 0), baseline - saved.get(_IMPORTS, 0)
    # A framework takes seconds to import, which must not hide a slower load beside it.
    grew_by_itself = own - other > max(floor, _ALLOWANCES[metric].share * other)
    return (own, other, floor) if grew_by_itself or _IMPORTS not in saved else (value, baseline, floor)


def _check(
    name: str, value: float, baseline: float, allowance: _Allowance, tolerances: Tolerances, loads: int
) -> Check:
    def allowed_by(side: Tolerances) -> float:
        own = side.by_metric.get(name)
        return own.of(baseline) if own else max(allowance.share * baseline, allowance.floor)

    allowed, subject = tolerances.least(allowed_by), allowance.subject
    verdict: Verdict = "ok"
    message = passing = None
    is_growth = split_label(name)[1] == GROWTH
    # A leak starts from nothing, so its change is in MB.
    scale = 1 if is_growth else baseline
    if value - baseline > allowed:
        verdict, passing = "regressed", str(math.ceil((value - baseline) * _ADVISED_ROOM))
        unit = "ms" if name.endswith("_ms") else "MB"
        confirmed = f" on the best of {loads} loads" if loads > 1 else ""
        change, most = (
            f"{signed(each)} {unit}" if is_growth or scale <= 0 else percent(each / scale)
            for each in (value - baseline, allowed)
        )
        message = (
            f"{name} regressed: {subject} took {figure(value)} {unit}{confirmed}, against the baseline's "
            f"{figure(baseline)} {unit} ({change}), and {most} is allowed."
        )
    elif not is_growth and baseline - value > allowed:
        verdict = "improved"
    return Check(
        metric=name,
        kind="stored",
        verdict=verdict,
        value=value,
        baseline=baseline,
        change=(value - baseline) / scale if scale > 0 else None,
        tolerance=allowed / scale if scale > 0 else None,
        passing=passing,
        message=message,
    )
