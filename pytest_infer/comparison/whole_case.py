"""The checks on a case as a whole, which wait for the end of its test."""

from __future__ import annotations

from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.verdicts import match, whole_case
from pytest_infer.verdicts.acceptance import CASE
from pytest_infer.verdicts.stored import unjudged


def completed(case: ComparedCase, *, runtime_judged: bool) -> Judgement:
    """Judges a new runtime and the model's size, and names what the test did not measure."""
    result, entry, baseline = case.result, case.entry, case.baseline
    if entry is None:
        return Judgement()
    drops_missing = case.runner.settings.drop_missing
    checks = whole_case.completed(result, entry, case.tolerances, drops_missing=drops_missing)
    if baseline.is_stored:
        checks += whole_case.unseen_runtime(result, entry, timings_judged=runtime_judged)
        checks += whole_case.still_failing(result, entry)
    if baseline.failure and any(check.verdict == "new" for check in result.checks):
        checks.append(unjudged(CASE, baseline.failure))
    if doubt := baseline.doubt():
        checks.append(unjudged(CASE, doubt))
    if entry.key == result.key:
        return Judgement(checks)
    model = f" of model {entry.model}" if entry.model != result.model else ""
    whose = f"{baseline.title}'s {'entry' if baseline.is_stored else 'case'}"
    return Judgement(
        checks, [f"compared with {whose} {entry.id}{model}, since this case has none of its own"]
    )


def unsupported(case: ComparedCase, reason: str) -> Judgement:
    """Fails a case that the baseline measured, and that the candidate cannot run."""
    result, entry, title = case.result, case.entry, case.baseline.title
    if entry is None or entry.batch != result.batch or not match.unmeasured(result, entry):
        return Judgement()
    if case.runner.settings.drop_missing:
        return Judgement()
    subject = title.capitalize() if case.baseline.is_stored else title
    return Judgement([unjudged(CASE, f"{subject} measured this case, and it cannot run any more: {reason}")])
