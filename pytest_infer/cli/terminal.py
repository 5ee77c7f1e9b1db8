"""Prints text that may come from users' files, wrapped and with its control characters escaped."""

from __future__ import annotations

import shutil
import textwrap

from pytest_infer.reports.terminal import changes, footnotes, layers, table
from pytest_infer.results.run import Run
from pytest_infer.settings.secrets import struck
from pytest_infer.wording import printable

_MIN_WIDTH = 40


def width() -> int:
    return max(_MIN_WIDTH, shutil.get_terminal_size().columns)


def say(text: str, lead: str = "") -> None:
    """Prints `lead`, then the text, wrapped and indented to line up after it. Paths are never split."""
    indent = " " * len(lead)
    for paragraph in struck(text).split("\n"):
        wrapper = textwrap.TextWrapper(width(), lead, indent, break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(printable(paragraph)) or lead.rstrip())
        lead = indent


def show_results(run: Run, *, with_layers: bool = True) -> None:
    """Prints the same causes and tables as pytest does, and last an early end."""
    room = width()
    for cause in footnotes.causes(run, room):
        print(struck("\n".join(cause)))
    for line in footnotes.notes(run, room) + table.render(run, room) + changes.render(run, room):
        print(line)
    for line in (layers.render(run, room) if with_layers else []) + footnotes.render(run, room):
        print(line)
    show_incomplete(run)


def show_incomplete(run: Run) -> None:
    for line in footnotes.incomplete(run, width()):
        print(line)
