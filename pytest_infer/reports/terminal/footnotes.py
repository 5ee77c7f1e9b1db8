"""What stands under the table: unsettled checks, skips and notes, each said once."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_infer.reports.terminal.table import case_names
from pytest_infer.results.run import Run
from pytest_infer.results.schema import UNSETTLED, Result
from pytest_infer.wording import printable

_NAMED_CASES = 2
_EMULATED = "{} is absent, so the CPU stood in for it; nothing here ran on the device"


def render(run: Run, idle_limits: Sequence[str], width: int) -> list[str]:
    lines = [f"{kind}: {text} ({cases})" for kind, text, cases in remarks_on(run.results)]
    lines += [f"limit covered no case that ran: {limit}" for limit in idle_limits]
    counts = Counter(check.verdict for result in run.results for check in result.checks)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    lines += [f"checks: {tally}"] if tally else []
    return [part for line in lines for part in wrapped(line, width)]


def remarks_on(results: Sequence[Result]) -> list[tuple[str, str, str]]:
    """Each remark's kind and text, and the cases that it is about."""
    cases_by_remark: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, result in zip(case_names(results), results, strict=True):
        remarks: list[tuple[str, str | None]]
        remarks = [(check.verdict, check.message) for check in result.checks if check.verdict in UNSETTLED]
        remarks += [("skipped", result.message)] if result.outcome == "skipped" else []
        remarks += [("emulated", _EMULATED.format(result.backend))] if result.source == "emulated" else []
        remarks += [("note", note) for note in result.notes]
        for kind, text in dict.fromkeys(remarks):
            cases_by_remark[kind, text or ""].append(name)
    return [(kind, text, listed(cases)) for (kind, text), cases in cases_by_remark.items()]


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(printable(line), width, subsequent_indent="  ", break_on_hyphens=False)


def listed(cases: Sequence[str]) -> str:
    more = len(cases) - _NAMED_CASES
    return ", ".join(cases[:_NAMED_CASES]) + (f" and {more} more" if more > 0 else "")
