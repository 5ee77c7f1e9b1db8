"""Makes a vendor tool's log the result of a test."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.gate.recorder import Ledger
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import Result

_IDENTITY = ("source", "model", "backend", "device", "precision", "computed_in", "batch", "threads")


def become(ledger: Ledger, run: Result, method: str) -> None:
    """Makes the row one about `run`."""
    result = ledger.result
    if result.metrics:
        raise InputError(
            f"{method} must come first in a test: a row is either measured here or read from a log. "
            f"Measure in a test of its own, and call record() after {method}."
        )
    for name in _IDENTITY:
        setattr(result, name, getattr(run, name))
    result.host, result.options = None, {}
    result.machine, result.runtime = dict(run.machine), dict(run.runtime)
    ledger.ingested = True


def adopt(ledger: Ledger, run: Result, log: Path, prefix: str) -> dict[str, float]:
    """The first log says what the row is about. Later ones add figures."""
    result = ledger.result
    if not ledger.ingested:
        become(ledger, run, "ingest()")
    elif run.source != result.source:
        raise InputError(f"{log} is {run.source}, and this row is {result.source}. Give it its own test.")
    values = ledger.enter(run.metrics, prefix, run.better)
    result.scored_on |= {prefix + name: dict(data) for name, data in run.scored_on.items()}
    result.quantiles_ms |= {prefix + name: list(each) for name, each in run.quantiles_ms.items()}
    result.fallbacks |= run.fallbacks
    result.layers = list(run.layers) or result.layers
    result.note(*run.notes)
    if run.fallbacks:
        result.note(f"layers that fall back from the device: {listed_fallbacks(run.fallbacks)}")
    if run.metrics.get("qps", 0) > 0:
        # A later log may be another machine's, which the row has no other place for.
        elsewhere = [value for key, value in sorted(run.machine.items()) if result.machine.get(key) != value]
        result.timed_on[prefix] = ", ".join([f"batch {run.batch or 'unknown'}", *elsewhere])
    if regression := ledger.regression:
        regression.check_scores([prefix + name for name in run.better])
        if {"qps", "mean_ms"} & run.metrics.keys():
            regression.check_once(prefix)
    return values
