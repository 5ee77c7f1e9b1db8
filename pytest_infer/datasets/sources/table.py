"""Datasets whose samples are the rows of a CSV, TSV or JSON Lines file."""

from __future__ import annotations

import math
from array import array
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from pytest_infer.datasets.fingerprint import key_orders
from pytest_infer.datasets.sources.base import IndexedStream, RawSample, Source, text_file
from pytest_infer.datasets.sources.delimited import Record, Row, find_layout, records
from pytest_infer.datasets.sources.numerals import Notation, as_written, number_or_text, plain, whole_or_text
from pytest_infer.datasets.sources.spellings import Spellings
from pytest_infer.errors import InputError, suggest
from pytest_infer.storage import json_text
from pytest_infer.storage.text import TextFile, fold


class TableSource(Source):
    """The samples of `from_table`. It checks the whole file once, and keeps only each row's line number."""

    def __init__(self, path: Path, label: str | None, encoding: str | None) -> None:
        self.name, self._path, self.folder = path.name, path, path.parent
        file = text_file(path, encoding, 'Dataset.from_table(..., encoding="cp1252")')
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        self._table = _JsonLines(file, label) if is_json else _Delimited(file, label)
        self._rows = IndexedStream(self._table.rows, str(path))
        self.labels_in_both_forms = self._table.spellings.in_both_forms
        names = self._table.names
        self._label = next((name for name in names if label is not None and fold(name) == fold(label)), None)
        self.labelled = self._label is not None
        if names and not self.labelled and label not in (None, "label"):
            raise InputError(f"{path} has no column {label!r}. {suggest(str(label), names)}")
        self._features = [name for name in self._table.numeric_names() if name != self._label]
        self._folded = {name: fold(name) for name in names}

    def __len__(self) -> int:
        return len(self._table.lines)

    def id(self, index: int) -> str:
        return f"line {self._table.lines[index]}"

    def read(self, index: int) -> RawSample:
        row = self._table.parse(self._rows.get(index))
        if self._label is None:
            return RawSample(row)
        label = written = row.get(self._label)
        if isinstance(label, str):
            label = whole_or_text(label)
        if isinstance(label, str) and self._table.is_numeric(self._label):
            label = float(label) if label else None
        if label is None or label == "" or (isinstance(label, float) and not math.isfinite(label)):
            raise InputError(
                f"{self._path}, {self.id(index)}: {self._label!r} is empty or not finite. "
                "Label the row, or remove it."
            )
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        return RawSample(row, as_written(label, written) if isinstance(written, str) else label)

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        return Row(raw.content), {"row": raw.content}

    def identity(self, raw: RawSample) -> object:
        return {fold(name): value for name, value in raw.content.items()}

    def orders(self, raw: RawSample, *, preprocessed: bool, collated: bool) -> list[list[str]]:
        names, *nested = key_orders(raw.content) if preprocessed else [self._features]
        # A last column of labels is left out, so that adding preprocess= keeps a plain table's fingerprint.
        names = names[:-1] if names[-1:] == [self._label] else names
        return [[self._folded.get(name) or fold(name) for name in names], *nested]

    def default_input(self, sample: Any, index: int) -> Any:
        if stray := self._table.stray_cell:
            # One stray word must not take a whole column out of the input.
            raise _not_a_number(self._path, *stray)
        if not self._features:
            raise InputError(
                f"{self._path} has no column of numbers to give the model. Turn each row into arrays with "
                "Dataset.from_table(path, preprocess=...), or use Dataset.from_images for a list of images."
            )
        values: list[float] = []
        for name in self._features:
            cell = sample.get(name)
            try:
                # Each value is converted alone, because numpy would take a null for NaN.
                values += map(float, np.asarray(cell, object).ravel() if type(cell) is list else [cell])
            except (TypeError, ValueError, OverflowError):
                raise _not_a_number(self._path, self._table.lines[index], name, cell) from None
        try:
            with np.errstate(over="raise"):
                return np.array(values).astype(np.float32)
        except FloatingPointError:
            raise InputError(
                f"{self._path}, {self.id(index)}: a number is too large for float32. "
                "Fix the cell, or handle it in preprocess=."
            ) from None

    def close(self) -> None:
        self._rows.close()


class _Delimited:
    """The rows of a CSV or TSV file, and which of its columns hold numbers."""

    def __init__(self, file: TextFile, label: str | None) -> None:
        self._file, self._path, self._layout = file, file.path, find_layout(file, label)
        header = self._layout.names
        # A column with no name is a spreadsheet's margin, or the index that pandas writes.
        self._columns = {name: at for at, name in enumerate(header) if name}
        self.names = list(self._columns)
        self._width = max(self._columns.values(), default=0) + 1
        self._check_header()
        label = next((name for name in self.names if label is not None and fold(name) == fold(label)), None)
        self.lines = array("q")
        self._notations = {name: Notation() for name in self.names}
        self.spellings = spellings = Spellings()
        for line, cells in self.rows():
            self._check_row(line, cells)
            self.lines.append(line)
            for name, at in self._columns.items():
                self._notations[name].see(line, cells[at])
            if label is not None:
                spellings.see(line, cells[self._columns[label]])
        numeric = {name: notation for name, notation in self._notations.items() if notation.numeric}
        if label is None and numeric and not any(isinstance(number_or_text(name), str) for name in numeric):
            raise self._headless()
        if label is not None:
            if stray := self._notations[label].stray:
                raise InputError(
                    f"{file}, line {stray[0]}: the label is {stray[1]!r:.60}, but most are numbers. "
                    "Fix the row, or use JSON Lines if the labels really are mixed."
                )
            # The label "1,2" may list two classes, unless the rest of the file uses decimal commas.
            commas = {other for other, notation in numeric.items() if "," in notation.proofs}
            if commas == {label} and self._layout.delimiter != ";":
                del numeric[label]
            if label not in numeric:
                spellings.require_one_each(file.path, "use JSON Lines if they really differ")
        file_marks = {mark for notation in numeric.values() for mark in notation.proofs}
        self._marks = {name: self._mark(name, file_marks) for name in numeric}
        strays = ((name, notation.stray) for name, notation in self._notations.items())
        self.stray_cell = next(((stray[0], name, stray[1]) for name, stray in strays if stray), None)
        """The line, column and text of a word in a column of numbers."""

    def rows(self) -> Generator[Any, None, None]:
        layout = self._layout
        return records(self._file, layout.delimiter, quoted=layout.quoted, after_line=layout.header_line)

    def parse(self, record: Record) -> Row:
        row = Row({name: record[1][at] for name, at in self._columns.items()})
        for name, mark in self._marks.items():
            row[name] = plain(row[name], mark)
        return row

    def is_numeric(self, name: str) -> bool:
        return name in self._marks

    def numeric_names(self) -> list[str]:
        return list(self._marks)

    def _check_header(self) -> None:
        where = f"{self._path}, line {self._layout.header_line}"
        notation, seen = Notation(), set()
        for name in filter(None, self._layout.names):
            notation.see(0, name)
        if notation.numeric:
            raise self._headless()
        for name in filter(None, self._layout.names):
            if fold(name) in seen:
                raise InputError(f"{where}: two columns are called {name!r}. Rename one.")
            seen.add(fold(name))

    def _headless(self) -> InputError:
        return InputError(
            f"{self._path}, line {self._layout.header_line}: these are numbers, not names. "
            "Give the file a header row, with a word for each column."
        )

    def _check_row(self, line: int, cells: list[str]) -> None:
        header, width = self._layout.names, self._width
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{self._path}, line {line}: {len(cells)} cells, but the header on line "
                f"{self._layout.header_line} names {width}. Give each row one cell a column, and keep "
                f"{self._layout.delimiter!r} out of cells that are not quoted."
            )
        if cells[:width] == header[:width]:
            raise InputError(f"{self._path}, line {line}: the header is here again. Remove this line.")

    def _mark(self, name: str, file_marks: set[str]) -> str:
        notation = self._notations[name]
        marks = set(notation.proofs) or file_marks
        if len(notation.proofs) > 1:
            (line, cell), (other_line, other_cell) = sorted(notation.proofs.values(), reverse=True)
            raise InputError(
                f"{self._path}, line {line}: {name!r} has {cell}, but {other_cell} on line {other_line}. "
                "Use one decimal mark throughout."
            )
        if len(marks) == 1:
            return next(iter(marks))
        if notation.doubt:
            raise InputError(
                f"{self._path}, line {notation.doubt[0]}: the comma in {notation.doubt[1]} could mark "
                "decimals or thousands. Write numbers with a decimal point, and no thousands separator."
            )
        return "."


class _JsonLines:
    """The rows of a JSON Lines file, and which of its keys hold numbers."""

    stray_cell = None

    def __init__(self, file: TextFile, label: str | None) -> None:
        self._file, self.spellings = file, Spellings()
        self.lines = array("q")
        self._holds_numbers: dict[str, bool] = {}
        first_spellings: dict[str, str] = {}
        for record in self.rows():
            self.lines.append(record[0])
            row = self.parse(record)
            if label is not None and isinstance(text := row.get(label), str):
                self.spellings.see(record[0], text.strip())
            for name, value in row.items():
                if name not in self._holds_numbers:
                    # A key in another letter case is the same column, unless one row has both.
                    first = first_spellings.setdefault(fold(name), name)
                    name = name if first in row.keys() else first  # noqa: SIM118 (Row's own test folds)
                while isinstance(value, list) and value:
                    value = value[0]
                self._holds_numbers[name] = self._holds_numbers.get(name) or isinstance(value, int | float)
        self.names = list(self._holds_numbers)

    def rows(self) -> Generator[Any, None, None]:
        return ((number, line) for number, line in self._file.lines() if line.strip())

    def parse(self, record: tuple[int, str]) -> Row:
        try:
            value = json_text.loads(record[1])
        except ValueError as error:
            problem = f"not valid JSON ({getattr(error, 'msg', error)})"
        else:
            if isinstance(value, dict):
                return Row(value)
            problem = "not a JSON object"
        raise InputError(f"{self._file}, line {record[0]}: {problem}. Write one {{...}} object a line.")

    def is_numeric(self, name: str) -> bool:
        """Always False, because JSON numbers are already parsed and JSON strings stay text."""
        return False

    def numeric_names(self) -> list[str]:
        return [name for name, holds_numbers in self._holds_numbers.items() if holds_numbers]


def _not_a_number(path: Path, line: int, name: str, cell: object) -> InputError:
    return InputError(
        f"{path}, line {line}: {name!r} holds numbers, but here it is {cell!r:.60}. "
        "Fix the cell, or handle it in preprocess=."
    )
