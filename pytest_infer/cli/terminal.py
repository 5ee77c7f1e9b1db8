"""Prints text that may come from users' files, so that it fits the terminal and cannot drive it."""

from __future__ import annotations

import shutil
import textwrap

from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.run import Run
from pytest_infer.wording import printable

_MIN_WIDTH = 40


def width() -> int:
    return max(_MIN_WIDTH, shutil.get_terminal_size().columns)


def say(text: str, lead: str = "") -> None:
    """Prints paragraphs, the first after `lead` and all in line with it. Paths stay whole."""
    indent = " " * len(lead)
    for paragraph in text.split("\n"):
        wrapper = textwrap.TextWrapper(width(), lead, indent, break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(printable(paragraph)) or lead.rstrip())
        lead = indent


def show_results(run: Run, *, with_layers: bool = True) -> None:
    """The table as pytest prints it, then what pytest would have said of each failure."""
    room = width()
    for line in table.render(run, room) + changes.render(run, room):
        print(line)
    for line in (layers.render(run, room) if with_layers else []) + footnotes.render(run, (), room):
        print(line)
    for name, result in zip(table.case_names(run.results), run.results, strict=True):
        if result.outcome == "failed":
            print(f"\nFAILED {name}")
            say(result.failure_text, "  ")
