"""The Markdown report, in GitHub's dialect, shortened to fit a size limit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_infer.reports.pages import build
from pytest_infer.reports.pages.document import Cell, Document, Failure, Kind, Section, Table, Tile
from pytest_infer.results.run import Run
from pytest_infer.wording import counted, printable

# A comment on a pull request holds at most 65,536 characters.
_COMMENT_BYTES = 65_000
_OPEN_FAILURES = 4
_SIGNS = {"bad": "\N{CROSS MARK}", "unsure": "\N{LARGE ORANGE DIAMOND}", "good": "\N{WHITE HEAVY CHECK MARK}"}
# Matches a word that GitHub cannot read as markup, a link, a mention, an emoji or a formula.
_PLAIN_WORD = re.compile(r"(?!.*www\.)\(?[-+]?\.?[^\W_]+(?:[-+_.,'/][^\W_]+)*[%)]*[.,;:]?|\d\d:\d\d|", re.I)


def render(run: Run, max_bytes: int = _COMMENT_BYTES) -> str:
    """Drops rows until the text fits. Returns an empty string if not even the headline fits."""
    document = build.build(run)
    max_entries = max(map(_entries, document.sections), default=0)
    while len((text := _page(document, max_entries)).encode()) > max_bytes:
        if not max_entries:
            return ""
        max_entries = max_entries * 2 // 3
    return text


def _entries(section: Section) -> int:
    return len(section.failures) + sum(len(table.rows) for table in section.tables)


def _page(document: Document, max_entries: int) -> str:
    blocks = [f"## {_SIGNS[document.tone]} pytest-infer: {_prose(document.headline)}", _prose(document.tally)]
    blocks += [f"> **{each.title}.** {_prose(each.text)}" for each in document.cautions]
    blocks.append("\n".join(map(_tile, document.tiles)))
    for section in document.sections:
        if _entries(section):
            body = _body(section, max_entries)
            blocks += _folded(section.title, body) if section.is_detail else [f"### {section.title}", *body]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _tile(tile: Tile) -> str:
    case = f": {_code(tile.case)}" if tile.case else ""
    return f"- {tile.title}: **{tile.value}** ({_prose(tile.detail)}{case})"


def _body(section: Section, room: int) -> list[str]:
    left_out = _entries(section) - room
    failures = [_failure(failure) for failure in section.failures[:room]]
    blocks, rest = failures[:_OPEN_FAILURES], failures[_OPEN_FAILURES:]
    blocks += _folded(f"{len(rest)} more", rest) if rest else []
    for table in section.tables:
        if rows := table.rows[:room]:
            blocks += [f"#### {_prose(table.title)}" if table.title else "", _table(table, rows)]
            room -= len(rows)
    if left_out > 0:
        noun = "cause" if section.failures else "row"
        blocks.append(f"Left out to fit: {counted(left_out, noun)}. An HTML report has more room.")
    return [*blocks, _prose(section.note)]


def _folded(summary: str, blocks: Sequence[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"]


def _failure(failure: Failure) -> str:
    text = "\n".join(map(printable, failure.lines))
    fence = _ticks(text, 3)
    head = f"**{_prose(failure.verdict)}: {_prose(failure.title)}**\n\n{_code(failure.cases)}"
    return f"{head}\n\n{fence}text\n{text}\n{fence}" if text else head


def _table(table: Table, rows: Sequence[Sequence[Cell]]) -> str:
    lines = [
        [_prose(header) for header, _ in table.columns],
        ["--:" if kind == "number" else ":--" for _, kind in table.columns],
        *([_cell(cell, kind) for cell, (_, kind) in zip(row, table.columns, strict=True)] for row in rows),
    ]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _cell(cell: Cell, kind: Kind) -> str:
    text = _code(cell.text) if kind in ("name", "trend") else _prose(cell.text)
    text = f"**{text}**" if cell.tone == "bad" and text else text
    text += "".join(f"\\{mark}" for mark in cell.mark)
    if kind == "verdict" and cell.tone in _SIGNS:
        return f"{_SIGNS[cell.tone]} {text}"
    return f"{text} ({cell.change.text})" if cell.change else text


def _prose(text: str) -> str:
    """Puts all but plain words in code spans, since GitHub finds mentions even in escaped text."""
    return " ".join(map(_word, printable(text).split(" ")))


def _word(word: str) -> str:
    if _PLAIN_WORD.fullmatch(word):
        return word
    # A sentence's own full stop or comma must not be copied with a flag or an id.
    return _code(word[:-1]) + word[-1] if len(word) > 1 and word[-1] in ".,:" else _code(word)


def _code(text: str) -> str:
    text = printable(text)
    ticks = _ticks(text, 1)
    pad = " " if text.strip("` ") != text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}" if text.strip() else ""


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
