"""The lines around the tables: notes before them, and after them whatever bears on the verdict."""

from __future__ import annotations

import textwrap

from pytest_infer.reports.headline import tallied
from pytest_infer.reports.remarks import check_counts, how_to_accept, remarks_on
from pytest_infer.results.run import Run
from pytest_infer.wording import printable


def notes(run: Run, width: int) -> list[str]:
    """Most of these come on every run, so they go where they cannot push the verdict off the screen."""
    lines = [f"note: {text} ({cases})" for kind, text, cases in remarks_on(run) if kind == "note"]
    return [part for line in lines for part in wrapped(line, width)] + [""] * bool(lines)


def render(run: Run, width: int) -> list[str]:
    lines = [f"{kind}: {text} ({cases})" for kind, text, cases in remarks_on(run) if kind != "note"]
    lines += [f"unjudged: {text}" for text in run.unjudged]
    lines += [f"limit covered no case that ran: {limit}" for limit in run.unused_limits]
    lines += [f"checks: {tallied(counts)}"] if (counts := check_counts(run.results)) else []
    advice, command = how_to_accept(run)
    shown = [part for line in (*lines, advice) for part in wrapped(line, width)]
    # A command that is wrapped could not be pasted.
    shown += [f"  {printable(command)}"] if command else []
    return ["", *shown] if shown else []


def incomplete(run: Run, width: int) -> list[str]:
    return wrapped(f"INCOMPLETE RUN: {run.incomplete}", width) if run.incomplete else []


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(printable(line), width, subsequent_indent="  ", break_on_hyphens=False)
