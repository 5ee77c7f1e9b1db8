"""Collects unsettled checks, skips, missing entries and notes, so that a report states each of them once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_infer.reports.changes import is_echo
from pytest_infer.reports.rows import case_names, first_names
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import acceptance, strength

_EMULATED = "{} is absent, so the CPU stood in for it; nothing here ran on the device"


def remarks_on(run: Run) -> list[tuple[str, str, str]]:
    """Each remark's kind and text, and the cases that it is about."""
    results = [*run.results, *run.skipped, *run.missing]
    cases_by_remark: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, result in zip(case_names(results), results, strict=True):
        remarks: list[tuple[str, str | None]]
        doubts = (
            each for each in result.checks if each.verdict in strength.UNSETTLED and not is_echo(each, result)
        )
        # A check that is excused needs no action, so it is only a note.
        remarks = [("note" if check.excused else check.verdict, check.message) for check in doubts]
        remarks += [(result.outcome, result.message)] if result.outcome in ("skipped", "missing") else []
        if result.source == "emulated" and result.outcome != "missing":
            remarks.append(("emulated", _EMULATED.format(result.backend)))
        remarks += [("note", note) for note in result.notes if result.outcome != "missing"]
        for kind, text in dict.fromkeys(remarks):
            cases_by_remark[kind, text or ""].append(name)
    return [(kind, text, first_names(cases)) for (kind, text), cases in cases_by_remark.items()]


def how_to_accept(run: Run) -> tuple[str, str]:
    """A sentence on how to accept what failed the run, and its command. Either may be empty.

    A single failed case needs none, since its own message ends with that.
    """
    lines = dict.fromkeys(each.to_accept for each in (*run.results, *run.lost) if each.to_accept)
    if any(entry.to_accept for entry in run.lost) or len(lines) > 1:
        what = "all of these changes" if len(lines) > 1 else "that"
        return f"To accept {what}, add a commit that says so:", acceptance.command(lines)
    # An entry that no commit can accept has a note that names a flag.
    return " ".join(dict.fromkeys(note for entry in run.lost for note in entry.notes)), ""


def check_counts(results: Iterable[Result]) -> Counter[str]:
    return Counter(strength.of_check(check, result) for result in results for check in result.checks)
