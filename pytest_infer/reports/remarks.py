"""Collects unsettled checks, skips, missing entries and notes, so that a report states each of them once."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_infer.reports.changes import is_echo
from pytest_infer.reports.rows import case_names, first_names
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import strength

_EMULATED = "{} is absent, so the CPU stood in for it; nothing here ran on the device"


def remarks_on(run: Run) -> list[tuple[str, str, str]]:
    """Each remark's kind and text, and the cases that it is about. What fails the run is a cause instead."""
    results = [*run.results, *run.skipped, *(entry for entry in run.missing if entry.accepted)]
    cases_by_remark: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, result in zip(case_names(results), results, strict=True):
        remarks: list[tuple[str, str | None]]
        unsettled = (each for each in result.checks if each.verdict in strength.UNSETTLED)
        doubts = (
            each
            for each in unsettled
            if not (is_echo(each, result) or (each.fails and result.outcome == "failed"))
        )
        # A check that is excused needs no action, so it is only a note.
        remarks = [("note" if check.excused else check.verdict, check.message) for check in doubts]
        remarks += [(result.outcome, result.message)] if result.outcome in ("skipped", "missing") else []
        if result.source == "emulated" and result.outcome != "missing":
            remarks.append(("emulated", _EMULATED.format(result.backend)))
        remarks += [("note", note) for note in result.notes if result.outcome != "missing"]
        if any(each.fails and each.verdict == "unjudged" for each in result.checks):
            # That a side looks unchanged is the very thing in doubt.
            remarks = [each for each in remarks if not str(each[1]).startswith("not paired: the model")]
        for kind, text in dict.fromkeys(remarks):
            cases_by_remark[kind, text or ""].append(name)
    return [(kind, text, first_names(cases)) for (kind, text), cases in cases_by_remark.items()]


def needs_action(note: str) -> bool:
    """True for a note that asks for something, or that qualifies the figures.

    One that asks names a setting, or says what to do in a further sentence.
    """
    return bool(
        re.search(r"--infer-|\binfer_\w|\w=|\. [A-Z]| is computed in | under load| has no effect", note)
    )


def check_counts(results: Iterable[Result]) -> Counter[str]:
    return Counter(strength.of_check(check, result) for result in results for check in result.checks)
