"""`infer.ingest()`: makes a vendor tool's log the result of a test."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pytest_infer.api.context import Context
from pytest_infer.api.returns import Metrics
from pytest_infer.comparison import scores, timings
from pytest_infer.errors import InputError
from pytest_infer.results.measurement import Scores, Timings
from pytest_infer.results.schema import Result


def ingest(context: Context, run: Result, log: Path, label: str) -> Metrics:
    """Records and judges a log's run. The first log says what the row is, and later ones add metrics."""
    recorder, result = context.recorder, context.recorder.result
    if not recorder.ingested:
        recorder.describe_log(run, "ingest()")
    elif run.source != result.source:
        raise InputError(f"{log} is {run.source}, and this row is {result.source}. Give it its own test.")
    # A later log may be another machine's, which the row has no other place for.
    elsewhere = [value for key, value in sorted(run.machine.items()) if result.machine.get(key) != value]
    recorder.note(*run.notes)
    recorder.add_layers(run.layers, run.fallbacks)
    for measured in (replace(each, label=label) for each in run.measurements):
        if isinstance(measured, Timings):
            timed_on = ", ".join([f"batch {run.batch or 'unknown'}", *elsewhere])
            timed = recorder.add(
                replace(measured, timed_on=timed_on if measured.metrics.get("qps") else None)
            )
            recorder.add_judgement(timings.judge_once(context.case, timed))
        elif isinstance(measured, Scores):
            recorder.add_judgement(scores.judge_once(context.case, recorder.add(measured)))
        else:
            recorder.add(measured)
    return Metrics(run.metrics)
