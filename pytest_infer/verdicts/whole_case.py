"""The rules on a case as a whole."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.results.schema import UNSETTLED, Check, Result
from pytest_infer.verdicts.differences import differences


def regressed(subject: str, message: str) -> Check:
    return Check(metric=subject, kind="stored", verdict="regressed", message=message)


def never_judged(checks: Sequence[Check], title: str) -> list[Check]:
    """Fails a case that no check could judge, although both of its sides ran."""
    checks = [check for check in checks if check.kind != "limit" and check.metric != "model_mb"]
    verdicts = {check.verdict for check in checks}
    if "unjudged" not in verdicts or not verdicts <= {"unjudged", "new"}:
        return []
    reason = next(check.message for check in checks if check.verdict == "unjudged")
    message = (
        f"{title} has this case too, and no check could compare the two: {reason}\n"
        "If that is as intended, deselect the case for this change, or run it with --infer-against= alone."
    )
    return [regressed("case", message)]


def still_regressed(result: Result, entry: Result) -> list[Check]:
    """Repeats the paired regressions of a report that serves as the baseline, if the model is the same.

    A report keeps no models, so they cannot be timed again.
    """
    same_model = (entry.model_sha256, entry.options) == (result.model_sha256, result.options)
    if not (result.model_sha256 and same_model):
        return []
    opening = "This is still the model that failed in the report that is the baseline"
    return [
        Check(metric=check.metric, kind="paired", verdict="regressed", message=f"{opening}: {check.message}")
        for check in entry.checks
        if (check.kind, check.verdict) == ("paired", "regressed")
    ]


def unseen_runtime(result: Result, entry: Result, *, timings_judged: bool) -> list[Check]:
    """Fails a change of runtime that no check could see."""
    if result.source in ("imported", "estimated") or not result.runtime or entry.batch != result.batch:
        return []
    compared = [
        check
        for check in result.checks
        if check.kind != "limit" and check.verdict != "new" and not result.is_emulator_timing(check.metric)
    ]
    timed = result.comparable_timings.keys() & entry.comparable_timings.keys()
    judged = timings_judged if timed else any(check.verdict not in UNSETTLED for check in compared)
    if not compared or judged or not (changed := differences(result.runtime, entry.runtime)):
        return []
    message = (
        f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
        "--infer-baseline-python=PATH, an interpreter with the baseline's runtime, or accept the "
        "change with --infer-save-baseline alone."
    )
    return [regressed("runtime", message)]
