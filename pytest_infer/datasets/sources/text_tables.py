"""The rows of a CSV, TSV or JSON Lines file, and which of its columns hold numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Generator
from typing import Any

from pytest_infer.datasets.sources.base import (
    IndexedStream,
)
from pytest_infer.datasets.sources.delimited import Record, Row, find_layout, records
from pytest_infer.datasets.sources.numerals import Notation, number_or_text, plain
from pytest_infer.datasets.sources.spellings import Spellings
from pytest_infer.errors import InputError
from pytest_infer.storage import json_text
from pytest_infer.storage.text import TextFile, fold


class _TextTable(ABC):
    """A table in a text file. It checks the whole file once, and keeps only each row's line number."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.lines = array("q")
        self._records = IndexedStream(self.rows, str(file))

    @abstractmethod
    def rows(self) -> Generator[Any, None, None]: ...

    @abstractmethod
    def parse(self, record: Any) -> Row: ...

    def __len__(self) -> int:
        return len(self.lines)

    def id(self, index: int) -> str:
        return f"line {self.lines[index]}"

    def row(self, index: int) -> Row:
        return self.parse(self._records.get(index))

    def close(self) -> None:
        self._records.close()


class Delimited(_TextTable):
    """The rows of a CSV or TSV file, and which of its columns hold numbers."""

    def __init__(self, file: TextFile, label: str | None) -> None:
        super().__init__(file)
        self._path, self._layout = file.path, find_layout(file, label)
        header = self._layout.names
        # A column with no name is a spreadsheet's margin, or the index that pandas writes.
        self._columns = {name: at for at, name in enumerate(header) if name}
        self.names = list(self._columns)
        self._width = max(self._columns.values(), default=0) + 1
        self._check_header()
        label = next((name for name in self.names if label is not None and fold(name) == fold(label)), None)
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


class JsonLines(_TextTable):
    """The rows of a JSON Lines file, and which of its keys hold numbers."""

    stray_cell = None

    def __init__(self, file: TextFile, label: str | None) -> None:
        super().__init__(file)
        self.spellings = Spellings()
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
