"""The checks on a case as a whole, which wait for the end of its test."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from pytest_infer.api.context import Context
from pytest_infer.api.recorder import Judgement
from pytest_infer.comparison import data
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InferError
from pytest_infer.models import model_files
from pytest_infer.models.model import is_address
from pytest_infer.results.schema import UNSETTLED, Check, Result
from pytest_infer.verdicts import match, placement, resources
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.stored import unjudged


def completed(context: Context) -> Judgement:
    """Judges a new runtime and the model's size, and names what the test did not measure."""
    result, entry = context.recorder.result, context.entry
    if entry is None:
        return Judgement(_never_judged(context, ()))
    checks = (
        [] if context.counterpart else [*_unseen_runtime(context, entry), *_still_regressed(result, entry)]
    )
    notes = []
    if entry.batch == result.batch or not result.renamed_from:
        checks += resources.model_size(result, entry, context.tolerances) + match.unmeasured(result, entry)
    checks += placement.on_simulator(result, entry)
    if entry.key != result.key:
        model = f" of model {entry.model}" if entry.model != result.model else ""
        whose = f"{context.other_case.title}'s case" if context.other_case else "the baseline's entry"
        notes.append(f"compared with {whose} {entry.id}{model}, since this case has none of its own")
    if (other := context.other_case) and other.failure and any(c.verdict == "new" for c in result.checks):
        checks.append(unjudged("case", other.failure))
    return Judgement(checks + _never_judged(context, checks), notes)


def _never_judged(context: Context, further: Sequence[Check]) -> list[Check]:
    """Against a revision, both sides were at hand, so a case that no check could judge must not pass."""
    checks = [
        c for c in (*context.recorder.result.checks, *further) if c.kind != "limit" and c.metric != "model_mb"
    ]
    verdicts = {check.verdict for check in checks}
    if context.counterpart is None or "unjudged" not in verdicts or not verdicts <= {"unjudged", "new"}:
        return []
    reason = next(check.message for check in checks if check.verdict == "unjudged")
    message = (
        f"{context.counterpart.revision.title} has this case too, and no check could compare the two: "
        f"{reason}\n"
        "If that is as intended, deselect the case for this change, or run it with --infer-against= alone."
    )
    return [Check(metric="case", kind="stored", verdict="regressed", message=message)]


def unsupported(context: Context, reason: str) -> Judgement:
    """Fails a case that the baseline measured, and that today's model cannot run."""
    result, entry = context.recorder.result, context.entry
    if entry is None or entry.batch != result.batch or not match.unmeasured(result, entry):
        return Judgement()
    unchanged = (
        context.runner.has_model and _is_same_model(context.runner, entry) and entry.options == result.options
    )
    if unchanged and not context.counterpart:
        # The model has not changed, so it is this machine that lacks something.
        return Judgement()
    if other := context.other_case:
        message = f"{other.title} measured this case, and it cannot run any more: {reason}"
        return Judgement([Check(metric="case", kind="stored", verdict="regressed", message=message)])
    message = (
        f"The baseline measured this case, and it cannot run any more: {reason} If that is intended, take "
        "the case out of the test, and drop its entry with --infer-drop-missing."
    )
    return Judgement([Check(metric="case", kind="stored", verdict="regressed", message=message)])


def shares_model_or_data(runner: Runner, entry: Result) -> bool:
    """The evidence that a test is an entry's successor, where their names give none."""
    if not runner.has_model:
        # Only metrics of the same name will be compared, and that is evidence enough.
        return entry.model is None or entry.source in ("imported", "estimated")
    with suppress(InferError):
        counts = {text: count for text in entry.timed_data.values() if (count := data.timed_count(text))}
        timed = (data.timed_data(runner, None, count) == text for text, count in counts.items())
        scored = (data.saved_indices(runner, each) is not None for each in entry.scored_on.values())
        return _is_same_model(runner, entry) or any(timed) or any(scored)
    return False


def _is_same_model(runner: Runner, entry: Result) -> bool:
    known = {
        entry.model_sha256,
        entry.source_sha256,
        *(each.get("source") for each in entry.scored_by.values()),
    }
    path = runner.exported(runner.spec)[0].model_file()
    return not is_address(path) and model_files.sha256_of(path) in known


def _still_regressed(result: Result, entry: Result) -> list[Check]:
    """A report keeps no models, so its paired regression cannot be timed again.

    It stands for the same model.
    """
    if not result.model_sha256 or (entry.model_sha256, entry.options) != (
        result.model_sha256,
        result.options,
    ):
        return []
    opening = "This is still the model that failed in the report that is the baseline"
    return [
        Check(metric=check.metric, kind="paired", verdict="regressed", message=f"{opening}: {check.message}")
        for check in entry.checks
        if (check.kind, check.verdict) == ("paired", "regressed")
    ]


def _unseen_runtime(context: Context, entry: Result) -> list[Check]:
    """Fails a change of runtime that no check could see."""
    result = context.recorder.result
    if result.source in ("imported", "estimated") or not result.runtime or entry.batch != result.batch:
        return []
    compared = [
        check
        for check in result.checks
        if check.kind != "limit" and check.verdict != "new" and not result.is_emulator_timing(check.metric)
    ]
    timed = result.timed_on.keys() & entry.timed_on.keys()
    judged = context.recorder.runtime_judged if timed else any(c.verdict not in UNSETTLED for c in compared)
    if not compared or judged or not (changed := differences(result.runtime, entry.runtime)):
        return []
    message = (
        f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
        "--infer-baseline-python=PATH, an interpreter with the baseline's runtime, or accept the "
        "change with --infer-save-baseline alone."
    )
    return [Check(metric="runtime", kind="stored", verdict="regressed", message=message)]
