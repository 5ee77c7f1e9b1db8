"""Where a saved baseline cannot judge something, runs the commit that it was saved at in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.results.measurement import Measurement


def at_its_commit(
    case: ComparedCase, saved: Measurement | None, judge: Callable[[ComparedCase], Judgement]
) -> Judgement:
    """Judges the case against the commit that made a saved measurement. It has no checks if that fails."""
    if saved is None or saved.commit is None:
        return Judgement()
    baseline, notes = case.baseline.at_commit(saved.commit)
    found = replace(case, baseline=baseline).judged(judge) if baseline else Judgement()
    checks = [check for check in found.checks if check.verdict not in ("unjudged", "new")]
    # With the candidate's weights, that side can show a regression of the code, and cannot rule one out.
    if baseline and not any(check.fails for check in checks) and (doubt := baseline.doubt(as_of_a_save=True)):
        checks, notes = [], [f"the baseline's commit cannot stand in for it. {doubt}"]
    return replace(found, checks=checks, rescored={}) if checks else Judgement(notes=notes)


def for_scores(
    case: ComparedCase, names: Iterable[str], judge: Callable[[ComparedCase], Judgement]
) -> Judgement:
    """Judges the named scores against the baseline, and those that it cannot settle against its commit."""
    found = case.judged(judge)
    lacking = [check.metric for check in found.checks if check.fails and check.verdict == "unjudged"]
    failed = {check.metric for check in found.checks if check.fails}
    fallen = [name for name in names if name not in failed and _fell_on_new_data(case, name)]
    if not (lacking or fallen) or (entry := case.entry) is None:
        return found
    again = at_its_commit(case, entry.measurements.holder_of([*lacking, *fallen][0]), judge)
    better = {
        check.metric: check
        for check in again.checks
        if check.metric in lacking or (check.metric not in failed and check.fails)
    }
    checks = [better.pop(check.metric, check) for check in found.checks] + list(better.values())
    return replace(found, checks=checks) + Judgement(notes=again.notes)


def _fell_on_new_data(case: ComparedCase, name: str) -> bool:
    """True if the new samples are harder, or else the code is wrong on those alone."""
    ours, theirs = case.result.scores.get(name), case.entry and case.entry.scores.get(name)
    if not (ours and theirs) or ours.on.is_same(theirs.on):
        return False
    return ours.value > theirs.value if ours.better == "lower" else ours.value < theirs.value
