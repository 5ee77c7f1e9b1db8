"""Collects unsettled checks, skips, missing entries and notes, so that a report states each of them once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_infer.reports.changes import is_echo
from pytest_infer.reports.rows import case_names, first_names
from pytest_infer.results.run import Run
from pytest_infer.results.schema import UNSETTLED, Result
from pytest_infer.verdicts import strength

_HOW_TO_DROP = "A saved baseline keeps missing entries until the run that saves it has --infer-drop-missing."
_EMULATED = "{} is absent, so the CPU stood in for it; nothing here ran on the device"


def remarks_on(run: Run) -> list[tuple[str, str, str]]:
    """Each remark's kind and text, and the cases that it is about."""
    results = [*run.results, *run.skipped, *run.missing]
    cases_by_remark: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, result in zip(case_names(results), results, strict=True):
        remarks: list[tuple[str, str | None]]
        doubts = (each for each in result.checks if each.verdict in UNSETTLED and not is_echo(each, result))
        remarks = [(check.verdict, check.message) for check in doubts]
        remarks += [(result.outcome, result.message)] if result.outcome in ("skipped", "missing") else []
        if result.source == "emulated" and result.outcome != "missing":
            remarks.append(("emulated", _EMULATED.format(result.backend)))
        remarks += [("note", note) for note in result.notes]
        for kind, text in dict.fromkeys(remarks):
            cases_by_remark[kind, text or ""].append(name)
    return [(kind, text, first_names(cases)) for (kind, text), cases in cases_by_remark.items()]


def how_to_drop(run: Run) -> list[str]:
    """The advice on missing entries. Another revision's case has no backend here, and needs none."""
    return [_HOW_TO_DROP] * any(entry.backend or entry.source != "measured" for entry in run.missing)


def check_counts(results: Iterable[Result]) -> Counter[str]:
    return Counter(strength.of_check(check, result) for result in results for check in result.checks)
