"""How strongly a case that passed was checked."""

from __future__ import annotations

from pytest_infer.results.schema import Check, Result

LOOSE, UNCHANGED, ACCEPTED = "loose", "unchanged", "accepted"
UNSETTLED = ("inconclusive", "unjudged")
# A stored check that its user has made this tight does not count as loose.
_TIGHT_TOLERANCE = 0.1


def of_check(check: Check, result: Result) -> str:
    """The check's verdict, with a more exact word for `ok` where there is one."""
    if check.verdict != "ok" or check.kind == "limit":
        return check.verdict
    if check.metric in result.accepted:
        return ACCEPTED
    if check.unchanged:
        return UNCHANGED
    return LOOSE if _is_loose(check, result) else "ok"


def of_case(result: Result) -> str:
    """The word that most deserves a reviewer's attention, among those of its checks."""
    words = {of_check(check, result) for check in result.checks if not check.excused}
    return next(
        (word for word in (*UNSETTLED, ACCEPTED, LOOSE, "improved", "new", UNCHANGED) if word in words), "ok"
    )


def _is_loose(check: Check, result: Result) -> bool:
    """True for a stored check of a speed, where no paired check stands beside it."""
    if check.kind != "stored" or check.tolerance is None or result.kind_of(check.metric) != "timing":
        return False
    is_recorded = check.metric in result.scores
    share = check.tolerance / abs(check.baseline or 1) if is_recorded else check.tolerance
    if share <= _TIGHT_TOLERANCE:
        return False
    if is_recorded:
        return True
    for timed in result.benchmarks:
        if check.metric in (speeds := [timed.name(metric) for metric in timed.speed_metrics]):
            pairs = (each for each in result.checks if each.kind == "paired" and each.verdict != "unjudged")
            return not any(each.metric in speeds for each in pairs)
    return False
