"""What a passing run changes in a baseline's entry. Nothing here lowers the bar without being told to."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from pytest_infer.results.metrics import TOKEN_MEDIANS, direction_of, split_label
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.differences import like
from pytest_infer.verdicts.scores import data_behind, model_behind, same_data

_MAX_HISTORY = 20
_DIGITS = 6


def accepted(result: Result) -> Result:
    """Today's state as an entry, without what varies from run to run and means nothing later."""
    entry = replace(
        deepcopy(result),
        id=result.test or result.id,
        renamed_from=None,
        supersedes=None,
        accepted={},
        device=None,
        host=None,
        worker=None,
        attempt=None,
        layers=[],
        quantiles_ms={},
        differences={},
        rescored={},
        checks=[],
        notes=[],
        message=None,
    )
    entry.metrics = {
        name: value if name in result.better or isinstance(value, int) else _rounded(value)
        for name, value in result.metrics.items()
        if name != "build_ms" and not result.is_emulator_timing(name)
    }
    entry.metrics |= {name: each["mean"] for name, each in result.rescored.items() if "mean" in each}
    entry.better = {name: better for name, better in entry.better.items() if name in entry.metrics}
    entry.history = {
        each.name(each.rate_metric): [_rounded(stored.unhindered_qps(each.metrics, each.rate_metric))]
        for each in map(result.measurement, result.timed_on)
    }
    return entry


def carried(entry: Result) -> Result:
    """An entry of another baseline, or a row of a report that served as one."""
    return entry if entry.history else accepted(entry)


def restored(row: Result) -> Result:
    """A failed row of a report, as an entry: it has the values that it was itself compared with."""
    entry = deepcopy(row)
    for check in row.checks:
        if check.kind != "stored" or check.baseline is None or check.metric not in row.metrics:
            continue
        entry.metrics[check.metric] = check.baseline
        entry.scored_on.get(check.metric, {}).pop("right", None)
        prefix, plain = split_label(check.metric)
        if plain == "qps":
            # These describe today's calls, and would excuse the slowdown that they show.
            for name in ("min_ms", "relative_time", "cpu_wait"):
                entry.metrics.pop(prefix + name, None)
        elif plain in TOKEN_MEDIANS:
            entry.metrics.pop(check.metric.removesuffix("_ms") + "_min_ms", None)
    # Its models are those that failed, so they must not stand in for the baseline's.
    entry.scored_by = {name: {"model": None} for name in row.better}
    entry.rescored = {}
    return entry


def advanced(saved: Result, result: Result, judged: Result | None) -> Result:
    """The entry after a run that passed. `judged` is the entry that the run was compared with.

    That differs from `saved` if another run has saved since. Speed and each score are updated separately,
    so that a gain in one lets no loss in another through.
    """
    today = accepted(result)
    if result.supersedes and saved == judged:
        return today
    entry = deepcopy(saved)
    for name in ("id", "test", "outcome", "model", "backend", "precision", "batch", "swept", "recipe"):
        setattr(entry, name, getattr(today, name))
    for metric in today.better:
        _advance_score(entry, today, result, metric, saved, judged)
    if not saved.timed_on or (judged and _timings_of(judged) == _timings_of(saved)):
        _advance_timings(entry, today, result, other_batch=saved.batch != today.batch)
    return entry


def without_unmeasured(entry: Result, result: Result) -> Result:
    """The entry without the scores and benchmarks that its test has stopped measuring."""
    entry = deepcopy(entry)
    _drop_benchmarks(entry, entry.timed_on.keys() - result.timed_on.keys())
    for metric in entry.better.keys() - result.metrics.keys():
        for values in (entry.metrics, entry.better, entry.scored_on, entry.scored_by):
            values.pop(metric, None)
    return entry


def _advance_score(
    entry: Result, today: Result, result: Result, metric: str, saved: Result, judged: Result | None
) -> None:
    verdict = next((c.verdict for c in result.checks if c.metric == metric and c.kind != "limit"), None)
    value, data, model = today.metrics[metric], today.scored_on.get(metric, {}), today.scored_by.get(metric)
    rescored = result.rescored.get(metric, {})
    if metric in saved.metrics and verdict != "unjudged" and _on_same_data(today, saved, metric):
        gain = (value - saved.metrics[metric]) * (-1 if today.better[metric] == "lower" else 1)
        if not (verdict in ("new", "improved") and gain > 0):
            # The value stays. An older entry still gains today's fingerprint, and a model to score again.
            value = saved.metrics[metric]
            data = _with_right(data, data_behind(saved, metric).get("right"))
            model = saved.scored_by[metric] if saved.scored_by.get(metric, {}).get("model") else model
    elif metric in saved.metrics and (
        judged is None or _score_of(judged, metric) != _score_of(saved, metric)
    ):
        # Another run has changed this score since, and today's cannot be compared with that.
        return
    elif "baseline" in rescored and verdict != "improved":
        value, data = rescored["baseline"], _with_right(data, rescored.get("right"))
        model = dict(model_behind(saved, metric))
    entry.metrics[metric], entry.better[metric] = value, today.better[metric]
    for values, new in ((entry.scored_on, data), (entry.scored_by, model)):
        values.pop(metric, None)
        values.update({metric: new} if new else {})
    if (count := _count_beside(today, metric)) and "samples" in data:
        entry.metrics[count] = data["samples"]


def _on_same_data(today: Result, saved: Result, metric: str) -> bool:
    return today.batch == saved.batch and same_data(data_behind(today, metric), data_behind(saved, metric))


def _with_right(data: dict[str, Any], right: str | None) -> dict[str, Any]:
    return {key: value for key, value in (data | {"right": right}).items() if value is not None}


def _count_beside(result: Result, metric: str) -> str | None:
    """The name of the `samples` metric that came with a score."""
    counts = (name for name in result.metrics if split_label(name)[1] == "samples")
    return max((name for name in counts if metric.startswith(split_label(name)[0])), key=len, default=None)


def _score_of(entry: Result, metric: str) -> object:
    return entry.metrics.get(metric), entry.scored_on.get(metric)


def _timings_of(entry: Result) -> object:
    speeds = [entry.metrics.get(name) for name in _speeds(entry, sorted(entry.timed_on))]
    return entry.model_sha256, entry.options, entry.timed_on, speeds


def _speeds(result: Result, prefixes: Iterable[str]) -> list[str]:
    return [each.name(name) for each in map(result.measurement, prefixes) for name in each.speed_metrics]


def _advance_timings(entry: Result, today: Result, result: Result, *, other_batch: bool) -> None:
    def verdicts(kind: str, prefix: str) -> set[str]:
        return {c.verdict for c in result.checks if c.kind == kind and c.metric in _speeds(result, [prefix])}

    faster, first = _faster(result), not entry.timed_on
    entry.machine = like(today.machine, entry.machine)
    elsewhere = other_batch or (entry.machine, entry.threads) != (today.machine, today.threads)
    if not today.timed_on and not first:
        return
    if faster or first or elsewhere:
        # The entry has one machine and one timed model, so benchmarks that did not run today cannot stay.
        _drop_benchmarks(entry, entry.timed_on.keys() - today.timed_on.keys())
    if today.timed_on and (faster or first or elsewhere):
        entry.machine, entry.runtime, entry.threads = today.machine, today.runtime, today.threads
    unpaired = any("unjudged" in verdicts("paired", prefix) for prefix in today.timed_on)
    more_complete = today.source == "estimated" and len(today.fallbacks) < len(entry.fallbacks)
    if faster or first or unpaired or more_complete or not entry.model_sha256:
        entry.model_sha256, entry.source_sha256 = today.model_sha256, today.source_sha256
        entry.options, entry.computed_in, entry.fallbacks = today.options, today.computed_in, today.fallbacks
        entry.metrics |= {
            name: today.metrics[name] for name in ("coverage", "model_mb") if name in today.metrics
        }
    gains = (check.metric for check in result.checks if check.verdict == "improved")
    improved = {metric for metric in gains if today.kind_of(metric) == "resource"}
    for prefix in today.timed_on:
        name = prefix + today.measurement(prefix).rate_metric
        if prefix in entry.timed_on and name not in entry.metrics:
            # The label was a benchmark's and is a generation's, or the other way round.
            _drop_benchmarks(entry, [prefix])
        renewed = elsewhere or prefix not in entry.timed_on or "unjudged" in verdicts("stored", prefix)
        values = {n: today.metrics[n] for n in _benchmark_metrics(today, prefix)}
        if not renewed:
            # A resource stays until it improves by itself, even where the speed is replaced.
            kept = {n for n in values if n in entry.metrics and n not in improved}
            kept = {n for n in kept if not faster or today.kind_of(n) == "resource"}
            values = {n: value for n, value in values.items() if n not in kept}
        entry.metrics |= values
        if renewed or faster:
            entry.timed_on[prefix], entry.history[name] = today.timed_on[prefix], today.history[name]
        elif entry.timed_on[prefix] == today.timed_on[prefix]:
            entry.history[name] = _history(entry.history.get(name, []), today.history[name])
        if prefix in today.timed_data and entry.timed_on[prefix] == today.timed_on[prefix]:
            entry.timed_data[prefix] = today.timed_data[prefix]
    entry.metrics = {n: v for n, v in today.metrics.items() if n == "model_mb"} | entry.metrics


def _history(on_record: list[float], today: list[float]) -> list[float]:
    """A run that would widen the stored tolerance is left out, or slow runs that pass would let more pass."""
    longer = (on_record + today)[-_MAX_HISTORY:]
    return longer if stored.default_tolerance(longer) <= stored.default_tolerance(on_record) else on_record


def _faster(result: Result) -> bool:
    speeds = [check for check in result.checks if check.metric in _speeds(result, result.timed_on)]
    speeds = [check for check in speeds if check.kind == "paired"] or speeds
    # One part of a request may get faster alone, if the other is not the least bit slower.
    verdicts = {
        check.verdict
        for check in speeds
        if not (
            split_label(check.metric)[1] in TOKEN_MEDIANS
            and check.verdict == "ok"
            and (check.change or 0) <= 0
        )
    }
    # A faster model with a worse tail would lower the bar for the next one's tail.
    worse_tail = any(
        direction_of(check.metric) == "lower" and (check.low or 0) > 0 for check in result.checks
    )
    return not worse_tail and "improved" in verdicts and verdicts <= {"improved", "new"}


def _benchmark_metrics(result: Result, prefix: str) -> list[str]:
    """The names of one benchmark's metrics. A name belongs to the longest label that it starts with."""
    longer = tuple(other for other in result.timed_on if len(other) > len(prefix))
    return [
        name
        for name in result.metrics
        if name.startswith(prefix) and not name.startswith(longer) and name not in result.better
        if result.kind_of(name) != "score" and split_label(name)[1] not in ("samples", "coverage", "model_mb")
    ]


def _drop_benchmarks(entry: Result, prefixes: Iterable[str]) -> None:
    for prefix in sorted(prefixes):
        entry.history.pop(prefix + entry.measurement(prefix).rate_metric, None)
        for name in _benchmark_metrics(entry, prefix):
            del entry.metrics[name]
        del entry.timed_on[prefix]
        entry.timed_data.pop(prefix, None)


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
