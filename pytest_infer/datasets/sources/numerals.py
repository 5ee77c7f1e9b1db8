"""Reads numbers as people write them, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

_WHOLE = re.compile(r"[+-]?[0-9]{1,300}(?:\.0{1,2})?")
_MARKLESS = re.compile(r"[+-]?(?:[0-9]+(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_FRACTION = re.compile(r"[+-]?(?:[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?|[0-9][eE][+-][0-9]+)")
_SPACES = " \u00a0\u202f'\u2019"
_GROUPS = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][+-]?[0-9]+)?"
    )
    for mark, groups in _GROUPS.items()
}
_TO_PLAIN = {mark: str.maketrans(mark + "\u2212", ".-", groups) for mark, groups in _GROUPS.items()}


def whole_or_text(cell: str) -> int | str:
    """An int for `3` or `3.0`, and otherwise the cell itself."""
    return int(cell.partition(".")[0]) if _WHOLE.fullmatch(cell) else cell


def number_or_text(cell: str) -> int | float | str:
    """As `whole_or_text`, but `2.5` is a float."""
    if not _FRACTION.fullmatch(cell) or not math.isfinite(number := float(cell)):
        return whole_or_text(cell)
    return int(number) if number.is_integer() else number


class _WrittenInt(int):
    text: str


class _WrittenFloat(float):
    text: str


def as_written(label: Any, text: str) -> Any:
    """A label that was read as a number. It keeps `text` where that is not how Python writes it, as 00731."""
    if type(label) not in (int, float) or str(label) == text:
        return label
    kept = _WrittenInt(label) if isinstance(label, int) else _WrittenFloat(label)
    kept.text = text
    return kept


def text_of(label: object) -> str:
    """A label's text as its file has it."""
    return label.text if isinstance(label, _WrittenInt | _WrittenFloat) else str(label)


def plain(cell: str, mark: str) -> str:
    """Rewrites a number whose decimal mark is `mark` so that `float` can read it."""
    return cell.translate(_TO_PLAIN[mark])


@dataclass
class Notation:
    """Collects evidence of how one column writes its numbers. Each example is a (line, cell) pair."""

    numbers: int = 0
    texts: int = 0
    first_text: tuple[int, str] | None = None
    proofs: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each decimal mark, a cell that can be read only with that mark."""
    doubt: tuple[int, str] | None = None
    """A cell such as 1,234, whose comma could also separate thousands."""

    @property
    def numeric(self) -> bool:
        return self.numbers > 0 and not self.texts

    @property
    def stray(self) -> tuple[int, str] | None:
        """A word in a column of mostly numbers."""
        return self.first_text if self.numbers > self.texts else None

    def see(self, line: int, cell: str) -> None:
        if not cell:
            return
        signed = cell.replace("\u2212", "-")
        if _MARKLESS.fullmatch(signed):
            self.numbers += 1
            return
        marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(signed)]
        if not marks:
            self.texts += 1
            self.first_text = self.first_text or (line, cell)
            return
        self.numbers += 1
        if len(marks) == 1:
            self.proofs.setdefault(marks[0], (line, cell))
        elif "," in cell:
            self.doubt = self.doubt or (line, cell)
