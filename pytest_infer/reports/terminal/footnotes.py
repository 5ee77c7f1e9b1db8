"""The lines under the table: remarks, unused limits, a count of the checks, and an early end."""

from __future__ import annotations

import textwrap
from collections import Counter

from pytest_infer.reports.remarks import HOW_TO_DROP, remarks_on
from pytest_infer.results.run import Run
from pytest_infer.wording import printable


def render(run: Run, width: int) -> list[str]:
    lines = [f"{kind}: {text} ({cases})" for kind, text, cases in remarks_on(run)]
    lines += [HOW_TO_DROP] if run.missing else []
    lines += [f"limit covered no case that ran: {limit}" for limit in run.unused_limits]
    counts = Counter(check.verdict for result in run.results for check in result.checks)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    lines += [f"checks: {tally}"] if tally else []
    return [part for line in lines for part in wrapped(line, width)]


def incomplete(run: Run, width: int) -> list[str]:
    return wrapped(f"INCOMPLETE RUN: {run.incomplete}", width) if run.incomplete else []


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(printable(line), width, subsequent_indent="  ", break_on_hyphens=False)
