"""The JSON that Bencher and github-action-benchmark read. Both follow a figure by its name."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_infer.reports.pages.rows import sourced
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable

_MAX_BENCHMARK_BYTES = 1024
_MAX_MEASURE_BYTES = 64
# Counts are left out, and so are the timings of a single call, which would only raise false alerts.
_TRACKED = [
    (re.compile(rf"(\w+_)?({names})"), better, unit)
    for names, better, unit in [
        ("qps", "higher", "samples/s"),
        ("speedup", "higher", "x"),
        ("sqnr_db", "higher", "dB"),
        ("coverage", "higher", "share"),
        (r"(mean|compute|p\d\d?(_\d+)?)_ms", "lower", "ms"),
        ("peak_rss_mb", "lower", "MB"),
        ("(max|mean)_abs_diff", "lower", "difference"),
    ]
]
_BUILT_IN = {"qps": ("throughput", 1), "mean_ms": ("latency", 1_000_000)}


def bencher(run: Run) -> str:
    benchmarks = {
        _fitted(name, _MAX_BENCHMARK_BYTES): measures
        for name, result in _named(run.results)
        if (measures := dict(_measure(result, metric) for metric, _, _ in _tracked(result)))
    }
    return _dumped(benchmarks)


def _measure(result: Result, metric: str) -> tuple[str, dict[str, float]]:
    """Bencher's own `latency` is in nanoseconds, so a score of that name must not pass for it."""
    name, scale = _BUILT_IN.get(metric, (metric, 1))
    if metric.lower() in ("throughput", "latency"):
        name = f"recorded_{metric}"
    ends = {"value": metric, "lower_value": f"{metric}_low", "upper_value": f"{metric}_high"}
    values = {key: result.metrics[each] * scale for key, each in ends.items() if each in result.metrics}
    return _fitted(printable(name), _MAX_MEASURE_BYTES), values


def bigger_is_better(run: Run) -> str:
    return _entries(run.results, "higher")


def smaller_is_better(run: Run) -> str:
    return _entries(run.results, "lower")


def _entries(results: Sequence[Result], direction: str) -> str:
    """github-action-benchmark takes one direction for a whole file."""
    return _dumped(
        [
            {
                "name": f"{name} {printable(metric)}",
                "unit": printable(sourced(unit, result)),
                "value": result.metrics[metric],
                "extra": printable(", ".join(_facts(result))),
            }
            for name, result in _named(results)
            for metric, better, unit in _tracked(result)
            if better == direction
        ]
    )


def _facts(result: Result) -> list[str]:
    versions = [f"{name} {version}" for name, version in result.runtime.items()]
    return [result.source, result.outcome, *filter(None, [result.model]), *versions]


def _named(results: Sequence[Result]) -> Iterator[tuple[str, Result]]:
    """The source leads the name, so such figures have a history of their own, however the name is cut."""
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
    """Each metric that is worth a history, with its direction and its unit."""
    for metric in result.metrics:
        if metric in result.better:
            yield metric, result.better[metric], "score"
        elif not result.is_hosts_own(metric):
            yield from ((metric, better, unit) for names, better, unit in _TRACKED if names.fullmatch(metric))


def _fitted(name: str, max_bytes: int) -> str:
    if len(encoded := name.encode()) <= max_bytes:
        return name
    return f"{encoded[: max_bytes - 9].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def _dumped(document: object) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
