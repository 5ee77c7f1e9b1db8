"""The rules on a case as a whole."""

from __future__ import annotations

from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import match, placement, resources
from pytest_infer.verdicts.acceptance import CASE
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.stored import unjudged
from pytest_infer.verdicts.tolerances import Tolerances


def completed(
    result: Result, entry: Result, tolerances: Tolerances, *, drops_missing: bool = False
) -> list[Check]:
    """The checks that wait until a case has measured everything, whatever it is compared with.

    With `drops_missing`, the user has said that what the test no longer measures is to go.
    """
    checks = [] if drops_missing else match.unmeasured(result, entry)
    # Another recipe changes the size of an unchanged model, and another batch size that of a compiled one.
    if not result.supersedes and (entry.batch == result.batch or not result.renamed_from):
        checks += resources.model_size(result, entry, tolerances)
    return checks + placement.on_simulator(result, entry)


def still_failing(result: Result, entry: Result) -> list[Check]:
    """Repeats the failures of a report that serves as the baseline, where its values would hide them."""
    checks = [
        unjudged(CASE, f"this case could not be judged in the report that is the baseline: {check.message}")
        for check in entry.checks
        if entry.outcome == "failed" and check.kind != "limit" and check.verdict == "unjudged" and check.fails
    ][:1]
    # A report keeps no models, so a paired regression cannot be timed again. It stands for the same model.
    if result.model_sha256 and (entry.model_sha256, entry.options) == (result.model_sha256, result.options):
        opening = "This is still the model that failed in the report that is the baseline"
        checks += [
            Check(
                metric=each.metric, kind="paired", verdict="regressed", message=f"{opening}: {each.message}"
            )
            for each in entry.checks
            if (each.kind, each.verdict) == ("paired", "regressed")
        ]
    return checks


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
    judged = timings_judged if timed else any(check.verdict != "unjudged" for check in compared)
    if not compared or judged or not (changed := differences(result.runtime, entry.runtime)):
        return []
    message = (
        f"The runtime is not the baseline's ({changed}), and no check could judge that. Give "
        "--infer-baseline-python=PATH, an interpreter with the baseline's runtime."
    )
    return [unjudged("runtime", message)]
