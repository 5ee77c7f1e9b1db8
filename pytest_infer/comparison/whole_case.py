"""The checks on a case as a whole, which wait for the end of its test."""

from __future__ import annotations

from pytest_infer.comparison import data
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.verdicts import match, placement, resources, whole_case
from pytest_infer.verdicts.stored import unjudged


def completed(case: ComparedCase, *, runtime_judged: bool) -> Judgement:
    """Judges a new runtime and the model's size, and names what the test did not measure."""
    result, entry, baseline = case.result, case.entry, case.baseline
    checks, notes = [], []
    if entry:
        if baseline.is_stored:
            checks += whole_case.unseen_runtime(result, entry, timings_judged=runtime_judged)
            checks += whole_case.still_regressed(result, entry)
        if entry.batch == result.batch or not result.renamed_from:
            checks += resources.model_size(result, entry, case.tolerances) + match.unmeasured(result, entry)
        checks += placement.on_simulator(result, entry)
        if entry.key != result.key:
            model = f" of model {entry.model}" if entry.model != result.model else ""
            whose = f"{baseline.title}'s {'entry' if baseline.is_stored else 'case'}"
            notes.append(f"compared with {whose} {entry.id}{model}, since this case has none of its own")
        if baseline.failure and any(check.verdict == "new" for check in result.checks):
            checks.append(unjudged("case", baseline.failure))
    if not baseline.is_stored:
        checks += whole_case.never_judged([*result.checks, *checks], baseline.title)
    return Judgement(checks, notes)


def unsupported(case: ComparedCase, reason: str) -> Judgement:
    """Fails a case that the baseline measured, and that the candidate cannot run."""
    runner, result, entry = case.runner, case.result, case.entry
    if entry is None or entry.batch != result.batch or not match.unmeasured(result, entry):
        return Judgement()
    if not case.baseline.is_stored:
        message = f"{case.baseline.title} measured this case, and it cannot run any more: {reason}"
    elif runner.has_model and data.is_same_model(runner, entry) and entry.options == result.options:
        # The model has not changed, so it is this machine that lacks something.
        return Judgement()
    else:
        message = (
            f"The baseline measured this case, and it cannot run any more: {reason} If that is intended, "
            "take the case out of the test, and drop its entry with --infer-drop-missing."
        )
    return Judgement([whole_case.regressed("case", message)])
