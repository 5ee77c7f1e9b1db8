"""`infer.ingest()`: makes a vendor tool's log the result of a test."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pytest_infer.api.context import Context
from pytest_infer.api.returns import Metrics
from pytest_infer.comparison import scores, timings
from pytest_infer.errors import InputError
from pytest_infer.results.schema import Result


def ingest(context: Context, run: Result, log: Path, prefix: str) -> Metrics:
    """The first log says what the row is about. Later ones add metrics."""
    recorder, result = context.recorder, context.recorder.result
    if not recorder.ingested:
        recorder.describe_log(run, "ingest()")
    elif run.source != result.source:
        raise InputError(f"{log} is {run.source}, and this row is {result.source}. Give it its own test.")
    timed_on = None
    if run.metrics.get("qps", 0) > 0:
        # A later log may be another machine's, which the row has no other place for.
        elsewhere = [value for key, value in sorted(run.machine.items()) if result.machine.get(key) != value]
        timed_on = ", ".join([f"batch {run.batch or 'unknown'}", *elsewhere])
    measured = recorder.add(replace(run.measurement(), prefix=prefix, timed_on=timed_on, notes=run.notes))
    recorder.add_judgement(scores.stored(context, measured))
    recorder.add_judgement(timings.stored(context, measured))
    return Metrics(measured.metrics)
