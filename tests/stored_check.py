"""The stored check, on plain values."""

from pytest_infer.results.schema import Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.tolerances import Tolerances


def stored_checks(today, saved, tolerance=None, timed_on="1x4"):
    today, saved = (Result(id="", metrics=each, timed_on={"": timed_on}) for each in (today, saved))
    return stored.checks(today.measurement(), today, saved, Tolerances(stored=tolerance))
