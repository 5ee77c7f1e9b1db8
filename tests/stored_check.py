"""The stored check, on plain values."""

from result_rows import result_of

from pytest_infer.verdicts import stored
from pytest_infer.verdicts.tolerances import Tolerances


def stored_checks(candidate, saved, tolerance=None, timed_on="1x4"):
    candidate, saved = (
        result_of(id="", metrics=each, timed_on={"": timed_on}) for each in (candidate, saved)
    )
    return stored.checks(candidate.timings[""], candidate, saved, Tolerances(stored=tolerance))
