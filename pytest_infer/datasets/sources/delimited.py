"""Splits delimited text into cells, and finds its delimiter and its header."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_infer.datasets.sources.base import TEXT_COLUMNS
from pytest_infer.datasets.sources.numerals import number_or_text
from pytest_infer.errors import InputError
from pytest_infer.storage.text import TextFile, fold

# A comma comes last, because it also turns up inside numbers and sentences.
DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"
_HEAD_ROWS, _TITLE_ROWS = 50, 3
_MAX_COLUMNS = 500_000
_MAX_CELL_CHARS = 16_000_000
_CONTENT = re.compile(rf'[^\s"{DELIMITERS}]')
_EXCEL_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)
_ESCAPED_CELL = re.compile(r'"[^"]*(?:""[^"]*)+"')

Record = tuple[int, list[str]]


class Row(dict[str, Any]):
    """A table's row, whose columns can be looked up in any letter case."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if isinstance(key, str) and fold(name) == fold(key):
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (isinstance(key, str) and fold(key) in map(fold, self))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is that method)


@dataclass(frozen=True)
class Layout:
    """How a table is written: its delimiter, whether cells may be quoted, and its header."""

    delimiter: str
    quoted: bool
    header_line: int
    names: list[str]


def records(
    file: TextFile, delimiter: str, *, quoted: bool, after_line: int = 0
) -> Generator[Record, None, None]:
    """Streams the first line number and the trimmed cells of each row that is not empty."""
    with contextlib.closing(file.lines()) as numbered:
        lines = (line for _, line in itertools.islice(numbered, after_line, None))
        rows: Iterator[Record] = (
            _parse_quoted(file, lines, delimiter, after_line)
            if quoted
            else (
                (number, _split_unquoted(line, delimiter))
                for number, line in enumerate(lines, after_line + 1)
            )
        )
        for number, cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield number, cells


def _split_unquoted(line: str, delimiter: str) -> list[str]:
    cells = line.split(delimiter)
    if '""' not in line:
        return cells
    # Spreadsheets and pandas escape a cell that holds quotes, even in TSV. Prose never has that form.
    return [cell[1:-1].replace('""', '"') if _ESCAPED_CELL.fullmatch(cell) else cell for cell in cells]


def _parse_quoted(file: TextFile, lines: Iterator[str], delimiter: str, after_line: int) -> Iterator[Record]:
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = after_line + 1
    try:
        while (cells := _next_row(reader)) is not None:
            yield number, cells
            number = after_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {number}: a quote is out of place, or a cell is too long ({error}). "
            'Close each quoted cell and write a quote inside it as "", or use JSON Lines.'
        ) from None


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    # The default limit is too small for a long document. It is global to the process, so it is restored.
    before = csv.field_size_limit(_MAX_CELL_CHARS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(before)


def split_line(line: str, delimiter: str) -> list[str]:
    """A rough split of one line, for finding the layout."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def head(file: TextFile) -> list[tuple[int, str]]:
    """The first lines that hold more than delimiters."""
    with contextlib.closing(file.lines()) as lines:
        filled = (
            (number, line)
            for number, line in lines
            if _CONTENT.search(line) and not _EXCEL_HINT.fullmatch(line.strip())
        )
        return list(itertools.islice(filled, _HEAD_ROWS))


def find_layout(file: TextFile, label: str | None) -> Layout:
    """The header is the first row with the column `label`, or else the first with several names."""
    lines = head(file)
    if not lines:
        raise InputError(f"{file} is empty. Give it a header, and a row for each sample.")
    if max(map(lines[0][1].count, DELIMITERS)) >= _MAX_COLUMNS:
        raise InputError(
            f"{file}, line {lines[0][0]}: more than {_MAX_COLUMNS:,} columns. Save such data as .npz."
        )
    is_tsv = file.path.suffix.lower() == ".tsv"
    splits = {delimiter: [split_line(line, delimiter) for _, line in lines] for delimiter in DELIMITERS}
    for rows in splits.values():
        # numpy.savetxt writes its header as a comment.
        if len(rows) > 1 and _are_numbers(rows[1]):
            rows[0][0] = rows[0][0].removeprefix("# ")
    if not (found := _by_label(splits, label)) and (one_column := _of_one_column(lines, is_tsv=is_tsv)):
        return one_column
    delimiter, at = found or _by_width(splits) or ("\t" if is_tsv else ",", 0)
    number, line = lines[at]
    names = splits[delimiter][at]
    for (above, _), cells in zip(lines[:at], splits[delimiter], strict=False):
        # A title or a note is narrower than the table. Anything else could be a sample.
        if _filled(cells) >= _filled(names) and not cells[0].startswith("#") and not cells[0].endswith(":"):
            raise InputError(
                f"{file}, line {above}: this looks like a row, but the header seems to be line {number}. "
                "Remove what is above the header, or name the label column with label=."
            )
    # Quotes in a TSV file are ordinary text, unless the header is quoted.
    return Layout(delimiter, delimiter != "\t" or not is_tsv or line.startswith('"'), number, names)


def _of_one_column(lines: list[tuple[int, str]], *, is_tsv: bool) -> Layout | None:
    """The layout of a table whose header is the one name of a column of texts. No delimiter splits it."""
    for number, line in lines[:_TITLE_ROWS]:
        if fold(name := line.strip().strip('"')) in TEXT_COLUMNS:
            return Layout(_NO_DELIMITER, not is_tsv or line.startswith('"'), number, [name])
    return None


def _by_label(splits: dict[str, list[list[str]]], label: str | None) -> tuple[str, int] | None:
    found = (
        (delimiter, at)
        for delimiter, rows in splits.items()
        for at, cells in enumerate(rows)
        if label is not None and _filled(cells) > 1 and fold(label) in map(fold, cells)
    )
    return min(found, key=lambda place: place[1], default=None)


def _by_width(splits: dict[str, list[list[str]]]) -> tuple[str, int] | None:
    for delimiter, rows in splits.items():
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and count > len(rows) / 2:
            at = next((at for at, cells in enumerate(rows) if _filled(cells) > 1), 0)
            # The index that pandas and R write has no name, so a lone column's header has one cell filled.
            is_indexed = at and len(rows[at - 1]) == 2 and not rows[at - 1][0] and rows[at][0].isdecimal()
            return delimiter, at - bool(is_indexed)
    return None


def _are_numbers(cells: list[str]) -> bool:
    return not any(isinstance(number_or_text(cell), str) for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
