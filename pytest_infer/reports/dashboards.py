"""The JSON that Bencher and github-action-benchmark read. Both track a metric by its name."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_infer.reports.rows import with_source
from pytest_infer.results.metrics import built_in
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable

_MAX_BENCHMARK_BYTES = 1024
_MAX_MEASURE_BYTES = 64
# Bencher's own name for a metric, and the factor that converts it to Bencher's unit.
_BENCHER_MEASURES = {"qps": ("throughput", 1), "mean_ms": ("latency", 1_000_000)}


def bencher(run: Run) -> str:
    benchmarks = {
        _shortened(name, _MAX_BENCHMARK_BYTES): measures
        for name, result in _named(run.results)
        if (measures := dict(_measure(result, metric) for metric, _, _ in _tracked(result)))
    }
    return _as_json(benchmarks)


def _measure(result: Result, metric: str) -> tuple[str, dict[str, float]]:
    """Renames a user's score called `latency` or `throughput`, since Bencher gives those its own units."""
    name, scale = _BENCHER_MEASURES.get(metric, (metric, 1))
    if metric.lower() in ("throughput", "latency"):
        name = f"recorded_{metric}"
    ends = {"value": metric, "lower_value": f"{metric}_low", "upper_value": f"{metric}_high"}
    values = {key: result.metrics[each] * scale for key, each in ends.items() if each in result.metrics}
    return _shortened(printable(name), _MAX_MEASURE_BYTES), values


def bigger_is_better(run: Run) -> str:
    return _entries(run.results, "higher")


def smaller_is_better(run: Run) -> str:
    return _entries(run.results, "lower")


def _entries(results: Sequence[Result], direction: str) -> str:
    """github-action-benchmark takes one direction for a whole file."""
    entries = [
        {
            "name": f"{name} {printable(metric)}",
            "unit": printable(with_source(unit, result)),
            "value": result.metrics[metric],
            "extra": printable(", ".join(_facts(result))),
        }
        for name, result in _named(results)
        for metric, better, unit in _tracked(result)
        if better == direction
    ]
    # It fails on an empty list, so a count of cases in that direction stands in for the metrics.
    outcome = "passed" if direction == "higher" else "failed"
    count = sum(result.outcome == outcome for result in results)
    return _as_json(entries or [{"name": f"{outcome} cases", "unit": "cases", "value": count}])


def _facts(result: Result) -> list[str]:
    versions = [f"{name} {version}" for name, version in result.runtime.items()]
    return [result.source, result.outcome, *filter(None, [result.model]), *versions]


def _named(results: Sequence[Result]) -> Iterator[tuple[str, Result]]:
    """Names each result. Its source comes first, so even a shortened name keeps a separate history."""
    seen: Counter[str] = Counter()
    for result in results:
        if result.outcome != "rerun":
            source = "" if result.source == "measured" else f"{result.source}:"
            target = f"on {result.target}" if result.target else ""
            name = printable(
                " ".join(filter(None, [source, result.test or result.id, target, result.worker]))
            )
            seen[name] += 1
            yield name + f" #{seen[name]}" * (seen[name] > 1), result


def _tracked(result: Result) -> Iterator[tuple[str, str, str]]:
    """Each metric that dashboards track, with its direction and its unit."""
    for metric in result.metrics:
        if metric in result.scores:
            info = built_in(metric)
            yield metric, result.scores[metric].better, "dB" if info and info.unit == "dB" else "score"
        elif not result.is_emulator_timing(metric) and (info := built_in(metric)) and info.tracked:
            yield metric, info.better, info.unit


def _shortened(name: str, max_bytes: int) -> str:
    if len(encoded := name.encode()) <= max_bytes:
        return name
    return f"{encoded[: max_bytes - 9].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def _as_json(document: object) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
