"""Datasets whose samples are the rows of a CSV, TSV, JSON Lines or Parquet file, or of a frame."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pytest_infer.datasets.fingerprint import key_orders
from pytest_infer.datasets.sources.base import (
    MOST_SLOW_READS,
    RawSample,
    Source,
    is_image,
    text_file,
)
from pytest_infer.datasets.sources.delimited import Row
from pytest_infer.datasets.sources.frame_rows import Columns, ParquetRows
from pytest_infer.datasets.sources.numerals import as_written, whole_or_text
from pytest_infer.datasets.sources.spellings import Spellings
from pytest_infer.datasets.sources.text_tables import Delimited, JsonLines
from pytest_infer.errors import InputError, suggest
from pytest_infer.storage.text import fold

PARQUET_SUFFIXES = (".parquet", ".pq")


class Table(Protocol):
    """The rows of a file or a frame, and which of its columns hold numbers."""

    names: list[str]
    spellings: Spellings

    @property
    def stray_cell(self) -> tuple[int, str, str] | None:
        """The line, column and text of a word in a column of numbers."""

    def __len__(self) -> int: ...

    def id(self, index: int) -> str: ...

    def row(self, index: int) -> Row: ...

    def is_numeric(self, name: str) -> bool:
        """True if the column's cells are numbers that are written as text."""

    def numeric_names(self) -> list[str]: ...

    def close(self) -> None: ...


def open_table(path: Path, label: str | None, encoding: str | None) -> TableSource:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        source = open_frame(ParquetRows(path), label, title=str(path))
    else:
        file = text_file(path, encoding, 'Dataset.from_table(..., encoding="cp1252")')
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        source = TableSource(JsonLines(file, label) if is_json else Delimited(file, label), label, str(path))
    source.name, source.folder = path.name, path.parent
    return source


def open_frame(
    sequence: Any, label: str | None, columns: Columns | None = None, title: str = "the frame"
) -> TableSource:
    """`columns` describe a sequence that is no `FrameRows`, as another revision is sent one."""
    columns = columns or sequence.columns
    source = TableSource(_Frame(sequence, columns, label, title), label, title)
    source.class_names = dict(enumerate(Row(columns["classes"]).get(label or "", ())))
    if len(sequence) and any(map(_is_large, sequence[0].values())):
        source.slow, source.most_sized = True, MOST_SLOW_READS
    return source


class TableSource(Source):
    """The samples of `from_table` and `from_frame`. `title` names the table in messages."""

    def __init__(self, table: Table, label: str | None, title: str) -> None:
        self.name = self._title = title
        self._table = table
        self.labels_in_both_forms = table.spellings.in_both_forms
        names = table.names
        self._label = next((name for name in names if label is not None and fold(name) == fold(label)), None)
        self.labelled = self._label is not None
        if names and not self.labelled and label not in (None, "label"):
            raise InputError(f"{title} has no column {label!r}. {suggest(str(label), names)}")
        self._features = [name for name in table.numeric_names() if name != self._label]
        self._folded = {name: fold(name) for name in names}

    def __len__(self) -> int:
        return len(self._table)

    def id(self, index: int) -> str:
        return self._table.id(index)

    def read(self, index: int) -> RawSample:
        row = self._table.row(index)
        if self._label is None:
            return RawSample(row)
        label = written = row.get(self._label)
        if isinstance(label, str):
            label = whole_or_text(label)
        if isinstance(label, str) and self._table.is_numeric(self._label):
            label = float(label) if label else None
        if label is None or label == "" or (isinstance(label, float) and not math.isfinite(label)):
            raise InputError(
                f"{self._title}, {self.id(index)}: {self._label!r} is empty or not finite. "
                "Label the row, or remove it."
            )
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        return RawSample(row, as_written(label, written) if isinstance(written, str) else label)

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        # A meta is cached with its sample, so it leaves out what is large.
        row = raw.content
        small = Row({name: cell for name, cell in row.items() if not _is_large(cell)}) if self.slow else row
        return Row(row), {"row": small}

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
            raise _not_a_number(f"{self._title}, line {stray[0]}", *stray[1:])
        if len(images := list(filter(is_image, sample.values()))) == 1:
            return images[0]
        if not self._features:
            raise InputError(
                f"{self._title} has no column of numbers to give the model. Turn each row into arrays with "
                "Dataset.from_table(path, preprocess=...), or use Dataset.from_images for a list of images."
            )
        if isinstance(self._table, _Frame) and self._features[0] in ("index", "level_0"):
            raise InputError(
                f"{self._title} starts with a column {self._features[0]!r}, as reset_index() leaves one, and "
                "the model would get it as a feature. Use reset_index(drop=True), or rename it if it is one."
            )
        values: list[float] = []
        for name in self._features:
            cell = sample.get(name)
            try:
                # Each value is converted alone, because numpy would take a null for NaN.
                values += map(float, np.asarray(cell, object).ravel() if type(cell) is list else [cell])
            except (TypeError, ValueError, OverflowError):
                raise _not_a_number(f"{self._title}, {self.id(index)}", name, cell) from None
        try:
            with np.errstate(over="raise"):
                return np.array(values).astype(np.float32)
        except FloatingPointError:
            raise InputError(
                f"{self._title}, {self.id(index)}: a number is too large for float32. "
                "Fix the cell, or handle it in preprocess=."
            ) from None

    def close(self) -> None:
        self._table.close()


class _Frame:
    """The rows of a frame or a Parquet file, whose cells have their types already."""

    stray_cell = None

    def __init__(self, rows: Any, columns: Columns, label: str | None, title: str) -> None:
        self._rows, self._numeric = rows, columns["numeric"]
        self.names, self.spellings = columns["names"], Spellings()
        if len(alike := [name for name in self.names if label and fold(name) == fold(label)]) > 1:
            raise InputError(f"{title} has the columns {alike}, and either could be the label. Rename one.")

    def __len__(self) -> int:
        return len(self._rows)

    def id(self, index: int) -> str:
        return f"row {index}"

    def row(self, index: int) -> Row:
        return Row(self._rows[index])

    def is_numeric(self, name: str) -> bool:
        return False

    def numeric_names(self) -> list[str]:
        return self._numeric

    def close(self) -> None:
        """The frame is the user's."""


def _is_large(cell: object) -> bool:
    """True for an image, a file's bytes, and a recording of a Hugging Face dataset."""
    is_file = isinstance(cell, dict) and not cell.keys().isdisjoint(("bytes", "array"))
    return is_image(cell) or is_file or isinstance(cell, bytes)


def _not_a_number(where: str, name: str, cell: object) -> InputError:
    return InputError(
        f"{where}: {name!r} holds numbers, but here it is {cell!r:.60}. "
        "Fix the cell, or handle it in preprocess=."
    )
