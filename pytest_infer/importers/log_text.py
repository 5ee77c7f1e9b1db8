"""Streams a log as plain text, without what a terminal, a CI server or a paste added to it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_infer.storage.text import read_lines, unreadable

OPEN_END = "\x03"
"""Marks a last line with no line break. A number there may be cut short, so no pattern matches it."""

NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?(?:[eE][-+]?[0-9]{1,2})?"
COUNT = r"[1-9][0-9]{0,11}"

_BLOCK_CHARS = 1 << 20
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[@-~]|[\]_][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)|\^\[\[[0-9;]{0,40}[mK]"
)
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
# GitLab follows the time with a stream's number, such as 01O.
_DATED = rf"\d{{4}}-\d\d-\d\d[T ]{_TIME}(?:Z|[+-]\d\d:?\d\d)?(?: \d\d[OE]\+?)?"
_STAMP = re.compile(rf"(?:\[(?:{_DATED}|{_TIME})\]|{_DATED}|(?<!\S)(?:[A-Z][a-z]{{2}} \d\d )?{_TIME})(?!\S)")
# This is a much quicker search than _STAMP. The lookbehind skips trtexec's own timestamps.
_STAMP_HINT = re.compile(r":\d\d:\d\d(?<!/\d{4}-\d\d:\d\d:\d\d)")
_SPACES = re.compile(r"[ \t\xa0]{2,}|[\t\xa0]")


def clean(text: str) -> str:
    text = _ESCAPE.sub("", text)
    if _STAMP_HINT.search(text):
        # A timestamp starts a line, so replacing it restores a lost line break.
        text = _STAMP.sub("\n", text)
    return _SPACES.sub(" ", text)


def blocks(path: Path) -> Iterator[str]:
    """The file's cleaned text, in blocks of whole lines."""
    held: list[str] = []
    size = 0
    for _, line in read_lines(path, lenient=True):
        if size > _BLOCK_CHARS:
            yield clean("\n".join(held))
            held, size = [], 0
        held.append(line)
        size += len(line) + 1
    yield clean("\n".join(held)) + ("" if _ends_its_line(path) else OPEN_END)


def lines(block: str, line_start: re.Pattern[str]) -> Iterator[str]:
    """The lines that are not blank. `line_start` finds those whose line break was lost."""
    return filter(None, map(str.strip, line_start.sub("\n", block).split("\n")))


def _ends_its_line(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4))
            return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))
    except OSError as error:
        raise unreadable(path, error) from None
