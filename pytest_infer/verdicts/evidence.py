"""The one rule that makes green need evidence, for every kind of baseline and for the `compare` command.

The unit is a quantity: the speed of one benchmark, one score, or one limit. One check that judges it is
enough. A quantity with only `unjudged` checks fails, unless the user asked for that or a commit accepts it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance


def weighed(result: Result) -> list[Check]:
    """A case's checks, once all are in: accepted ones are `ok`, and those that another covers are excused."""
    checks = [
        replace(check, verdict="ok") if acceptance.covers(result.accepted, check) else check
        for check in result.checks
    ]
    judged = {check.metric for check in checks if check.kind != "limit" and check.verdict != "unjudged"}
    return [
        replace(check, excused=True)
        if check.verdict == "unjudged" and check.kind != "limit" and check.metric in judged
        else check
        for check in checks
    ]


def failing(checks: Sequence[Check], *, strict: bool) -> list[Check]:
    """The weighed checks that fail a case. Noise and limits on emulated timings fail only a strict run."""
    return [check for check in checks if check.fails or (strict and _is_open(check))]


def _is_open(check: Check) -> bool:
    return check.verdict == "inconclusive" or (check.kind, check.verdict) == ("limit", "unjudged")


@dataclass(frozen=True)
class UnsupportedCase:
    """A case that skipped because its model or backend cannot do what it asks."""

    reason: str
    measured_nothing: bool
    unjudged_limits: Sequence[str]
    """The limit markers that cover it, and that it skipped before judging."""


def never_measured(
    results: Sequence[Result], unsupported: Mapping[str, UnsupportedCase], used_limits: Collection[str]
) -> list[str]:
    """The failures of a run: each test and each limit whose selected cases all skipped as unsupported."""
    cases_of: dict[str, list[str]] = {}
    for result in results:
        cases_of.setdefault(acceptance.without_parameters(result.id), []).append(result.id)
    empty = {
        test: cases
        for test, cases in cases_of.items()
        if all(case in unsupported and unsupported[case].measured_nothing for case in cases)
    }
    failures = [
        f"{test} measured nothing, since each of its selected cases skipped. {unsupported[cases[0]].reason} "
        f"Select a case that can run, or leave the test out with --deselect={test}"
        for test, cases in empty.items()
    ]
    limits = {
        limit: case.reason
        for name, case in unsupported.items()
        for limit in case.unjudged_limits
        if limit not in used_limits and acceptance.without_parameters(name) not in empty
    }
    return failures + [
        f"{limit} was never judged, since each selected case that it covers skipped. {reason} Make one of "
        "them run, or take them out of the test together with this limit."
        for limit, reason in sorted(limits.items())
    ]
