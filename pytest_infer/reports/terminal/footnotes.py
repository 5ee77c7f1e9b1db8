"""The lines under the table: remarks, limits that covered no case, and a count of the checks."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence

from pytest_infer.reports.remarks import remarks_on
from pytest_infer.results.run import Run
from pytest_infer.wording import printable


def render(run: Run, idle_limits: Sequence[str], width: int) -> list[str]:
    lines = [f"{kind}: {text} ({cases})" for kind, text, cases in remarks_on(run.results)]
    lines += [f"limit covered no case that ran: {limit}" for limit in idle_limits]
    counts = Counter(check.verdict for result in run.results for check in result.checks)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    lines += [f"checks: {tally}"] if tally else []
    return [part for line in lines for part in wrapped(line, width)]


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(printable(line), width, subsequent_indent="  ", break_on_hyphens=False)
