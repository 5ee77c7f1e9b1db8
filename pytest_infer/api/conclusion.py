"""What happens once a test's own code has ended."""

from __future__ import annotations

from functools import partial

from pytest_infer.api import drops, keep_float
from pytest_infer.api.context import Context
from pytest_infer.comparison import whole_case


def measure_drops(context: Context) -> None:
    """Measures what limits on drops need, and looks for advice if a derived precision breaches one."""
    context.sink.ran(context.runner)
    if context.scorings:
        keep_float.advise(context, drops.measure(context))
    context.precision.conclude([each.reference for each in context.scorings if each.reference])


def conclude(context: Context, *, completed: bool, unsupported: str | None = None) -> None:
    """Judges the case as a whole, and raises its failures. `unsupported` is why it could not run, if so."""
    recorder = context.recorder
    if completed or unsupported:
        context.prepare_baseline()
    if completed:
        judge = partial(whole_case.completed, runtime_judged=recorder.runtime_judged)
        recorder.add_judgement(context.case.judged(judge))
    elif unsupported:
        recorder.add_judgement(whole_case.unsupported(context.case, unsupported))
    recorder.raise_failures(takes_commits=context.baseline.acceptances is not None)
