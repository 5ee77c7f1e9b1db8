"""Reads lists that pair image files with labels, with or without a header."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_infer.datasets.sources.delimited import DELIMITERS, Record, head, records, split_line
from pytest_infer.datasets.sources.numerals import whole_or_text
from pytest_infer.errors import InputError
from pytest_infer.storage.text import TextFile, fold

IMAGE_SUFFIX = r"\.(?:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|jp2|p[bgpn]m|tga)"
IMAGE_NAME = re.compile(IMAGE_SUFFIX + r"\Z", re.IGNORECASE)
_NAME_THEN_LABEL = re.compile(rf'"?(.*?{IMAGE_SUFFIX})"?(?:\s+(.*))?', re.IGNORECASE)
_ANY_FILE_NAME = re.compile(r'\w\.[A-Za-z]\w{1,4}"?\Z')
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_LABEL_COLUMNS = ("label", "labels", "class", "class_id", "target", "category")
_INDEX_COLUMNS = ("", "id", "index")
_EXAMPLE = "Write an image's file name and its label on each line, as in 'cat.jpg 3'."


def read_label_list(file: TextFile) -> Iterator[tuple[int, str, str | None]]:
    """Streams each entry's line, file name and label. A list of bare names has no labels."""
    lines = head(file)
    for at, (first_line, text) in enumerate(lines):  # noqa: B007 (used after the loop)
        if found := _find_name(text):
            break
    else:
        raise InputError(f"{file} names no image file in its first lines. {_EXAMPLE}")
    delimiter, cells, name_at = found
    above = [
        (number, split_line(line, delimiter) if delimiter else line.split()) for number, line in lines[:at]
    ]
    for number, others in above:
        if _is_like_entry(others, cells, name_at, spaced=delimiter is None):
            raise InputError(f"{file}, line {number}: no image file is named here. {_EXAMPLE}")
    label_at = _label_column(file, first_line, cells, name_at, above[-1][1] if above else [])
    rows = (
        records(file, delimiter, quoted=delimiter != "\t" or '"' in text, after_line=first_line - 1)
        if delimiter
        else _spaced_records(file, first_line)
    )
    width = max(name_at, label_at or 0) + 1
    for number, row in rows:
        if row[0].startswith("# ") or (row[0].startswith("#") and not any(map(IMAGE_NAME.search, row))):
            continue
        if len(row) < width or not row[name_at] or (label_at is not None and not row[label_at]):
            raise InputError(f"{file}, line {number}: the file name or the label is missing. {_EXAMPLE}")
        if any(row[len(cells) :]) or (label_at is None and sum(map(bool, row)) > 1):
            raise InputError(f"{file}, line {number}: more cells than on line {first_line}. {_EXAMPLE}")
        label = None if label_at is None else row[label_at]
        # A spreadsheet separates cells with semicolons in locales that use a decimal comma.
        if label and delimiter == ";" and _DECIMAL_COMMA.fullmatch(label):
            label = label.replace(",", ".")
        yield number, row[name_at], label


def _is_like_entry(others: list[str], entry: list[str], name_at: int, *, spaced: bool) -> bool:
    """Whether a line above the first entry is really an entry with a mistyped suffix, and not a title."""
    if others[0].startswith("#") or any(fold(cell) in _LABEL_COLUMNS for cell in others):
        return False
    # In a list split by spaces, a file's name may take several words.
    names = others[-len(entry) :][:1] if spaced else others[name_at : name_at + 1]
    numbered = any(isinstance(whole_or_text(cell), int) for cell in others)
    return (len(others) == len(entry) and numbered) or (
        len(others) >= len(entry) and any(map(_ANY_FILE_NAME.search, names))
    )


def _find_name(line: str) -> tuple[str | None, list[str], int] | None:
    """The delimiter (None for spaces), the cells and the file's column, if this line is an entry."""
    if line.lstrip().startswith("# "):
        return None
    for delimiter in DELIMITERS:
        cells = split_line(line, delimiter)
        for at, cell in enumerate(cells):
            if len(cells) > 1 and IMAGE_NAME.search(cell):
                return delimiter, cells, at
    match = _NAME_THEN_LABEL.fullmatch(line.strip())
    return (None, list(filter(None, match.groups())), 0) if match else None


def _label_column(file: TextFile, line: int, cells: list[str], name_at: int, header: list[str]) -> int | None:
    names = [fold(name) for name in header]
    if len(names) == len(cells):
        for name in _LABEL_COLUMNS:
            if name in names and names.index(name) != name_at:
                return names.index(name)
    others = [at for at, cell in enumerate(cells) if cell and at != name_at]
    if len(others) > 1 or (others and len(names) == len(cells) and names[others[0]] in _INDEX_COLUMNS):
        raise InputError(
            f"{file}, line {line}: cannot tell which column is the label. Call it 'label' in a header row."
        )
    return others[0] if others else None


def _spaced_records(file: TextFile, first_line: int) -> Iterator[Record]:
    for number, line in file.lines():
        if number < first_line or not line.strip() or line.lstrip().startswith("# "):
            continue
        match = _NAME_THEN_LABEL.fullmatch(line.strip())
        if not match:
            raise InputError(f"{file}, line {number}: no image file is named here. {_EXAMPLE}")
        name, label = match.groups("")
        if re.match(r"[0-9]+\s", label):
            raise InputError(f"{file}, line {number}: {label!r} is more than one label. {_EXAMPLE}")
        yield number, [name, label]
