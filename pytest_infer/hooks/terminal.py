"""Prints the causes of failures, and the tables."""

from __future__ import annotations

import json
import re
from typing import Any

from pytest_infer.hooks.outcomes import REPORT_ATTRIBUTE
from pytest_infer.reports import causes
from pytest_infer.reports.headline import headline
from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable

_COLOURS = {"bad": "red", "unsure": "yellow", "good": "green"}
_FAILED = re.compile(r" (BREACHED|REGRESSED|UNJUDGED|FAILED|missing)$")
_WEAK = re.compile(r" (inconclusive|unjudged|loose|accepted)$")


def shorten_failures(reporter: Any) -> None:
    """Leaves each failed check one line in pytest's own sections, since the summary has the rest.

    Other plugins, such as JUnit's, have taken the whole message by now.
    """
    for report in reporter.stats.get("failed", ()) if reporter.verbosity <= 0 else ():
        payload, crash = getattr(report, REPORT_ATTRIBUTE, None), getattr(report.longrepr, "reprcrash", None)
        result = payload and Result.from_json(json.loads(payload)["result"])
        if not (result and crash and causes.is_told_by_its_checks(result)):
            continue
        lines = [printable(line) for line in causes.in_brief(result)]
        crash.message = f"{crash.message.partition(': ')[0]}: {lines[0]}"
        for entry in report.longrepr.reprtraceback.reprentries[-1:]:
            if getattr(entry, "style", None) == "value":
                entry.lines = [*lines, "The section `infer` below has the details, and what to do."]


def write_table(reporter: Any, run: Run) -> None:
    width = reporter.config.get_terminal_writer().fullwidth
    reporter.write_sep("=", "infer")
    # pytest has shown each error in full.
    for first, *rest in footnotes.causes(run, width, with_errors=False):
        reporter.write_line(first, red=True, bold=True)
        for line in rest:
            reporter.write_line(line)
    for line in footnotes.notes(run, width, verbose=reporter.verbosity > 0):
        reporter.write_line(line)
    for line in table.render(run, width) + changes.render(run, width):
        reporter.write_line(line, red=bool(_FAILED.search(line)), yellow=bool(_WEAK.search(line)))
    for line in layers.render(run, width) + footnotes.render(run, width):
        reporter.write_line(line)
    for line in footnotes.incomplete(run, width):
        reporter.write_line(line, yellow=True, bold=True)
    text, outcome = headline(run)
    for line in footnotes.wrapped(f"infer: {text}", width):
        reporter.write_line(line, bold=True, **{_COLOURS[outcome]: True})
