"""The lines around the tables: causes and notes before them, and after them whatever bears on the verdict."""

from __future__ import annotations

import textwrap

from pytest_infer.reports.causes import causes_of, compared_with
from pytest_infer.reports.headline import tallied
from pytest_infer.reports.remarks import check_counts, needs_action, remarks_on
from pytest_infer.results.run import Run
from pytest_infer.wording import printable


def causes(run: Run, width: int, *, with_errors: bool = True) -> list[list[str]]:
    """The lines of each cause. Only titles are wrapped, since a wrapped command could not be pasted."""
    return [
        [
            *wrapped(f"{cause.verdict}: {cause.title}", width),
            *(f"  {line}" for line in wrapped(cause.named_cases, width - 2)),
            *(f"  {printable(line)}" for line in cause.lines if with_errors or not cause.is_error),
            "",
        ]
        for cause in causes_of(run)
    ]


def notes(run: Run, width: int, *, verbose: bool = True) -> list[str]:
    """These go before the tables, where they cannot push the verdict off the screen."""
    found = [(text, cases) for kind, text, cases in remarks_on(run) if kind == "note"]
    told = "\n".join(line for cause in causes_of(run) for line in cause.lines)
    lines = [
        f"note: {text} ({cases})"
        for text, cases in found
        if (verbose or needs_action(text)) and text not in told
    ]
    return [part for line in lines for part in wrapped(line, width)] + [""] * bool(lines)


def render(run: Run, width: int) -> list[str]:
    lines = [f"{kind}: {text} ({cases})" for kind, text, cases in remarks_on(run) if kind != "note"]
    lines += [f"unjudged: {text}" for text in run.unjudged]
    lines += [f"limit covered no case that ran: {limit}" for limit in run.idle_limits]
    lines += [f"compared with {title}"] if (title := compared_with(run)) else []
    lines += [f"checks: {tallied(counts)}"] if (counts := check_counts(run.results)) else []
    shown = [part for line in lines for part in wrapped(line, width)]
    return ["", *shown] if shown else []


def incomplete(run: Run, width: int) -> list[str]:
    return wrapped(f"INCOMPLETE RUN: {run.incomplete}", width) if run.incomplete else []


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(printable(line), width, subsequent_indent="  ", break_on_hyphens=False)
