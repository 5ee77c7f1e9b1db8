"""Reads the rows of a frame, a Hugging Face dataset or a Parquet file by position, a block at a time."""

from __future__ import annotations

import bisect
import itertools
import json
import numbers
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypedDict

from pytest_infer.datasets.imagenet import decode_image
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer, unreadable

_BLOCK_ROWS, _KEPT_GROUPS = 32, 4
_MOST_ROWS_TO_SCAN = 100_000
# pandas gives these names to its index, in Parquet and in a CSV file that it has read back.
_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)?|")
_NUMBER = re.compile(r" *[-+]?(\d[\d.,]{0,30}|\.\d{1,30})([eE][-+]?\d+)? *")


class Columns(TypedDict):
    """What the rows of a frame hold."""

    names: list[str]
    numeric: list[str]
    classes: dict[str, list[str]]
    """For a column of class numbers, the names that the frame gives them."""


def is_frame(value: object) -> bool:
    """True for a frame of pandas or Polars, and for an Arrow table. Indexing one gives no row."""
    kind = type(value)
    return any(hasattr(kind, name) for name in ("iterrows", "collect_schema", "to_dicts", "to_batches"))


class FrameRows:
    """A sequence of dicts over a frame of pandas or Polars, an Arrow table or a Hugging Face dataset."""

    def __init__(self, frame: Any) -> None:
        self._given = frame
        self._block_start = -1
        self._block: list[dict[str, Any]] = []
        self.decodes_files = hasattr(type(frame), "features")

    @cached_property
    def _frame(self) -> Any:
        frame = self._given
        if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):
            return frame.collect()
        if isinstance(frame, Mapping) or not (is_frame(frame) or self.decodes_files):
            raise InputError(
                "Dataset.from_frame needs a frame of pandas or Polars, or one split of a Hugging Face "
                f"dataset, and not a {type(frame).__name__}. Pick a split, or use Dataset.from_samples."
            )
        if not hasattr(frame, "__len__"):
            raise InputError("A streamed dataset has no length or order. Load it without streaming=True.")
        names = list(map(str, frame.columns)) if hasattr(frame, "iloc") else []
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"The frame has two columns called {twice[0]!r}. Rename one.")
        return frame.with_format(None) if self.decodes_files else frame

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.decodes_files:
            return _plain(self._frame[index])
        if (start := index - index % _BLOCK_ROWS) != self._block_start:
            self._block, self._block_start = self._rows_from(start), start
        return _plain(self._block[index - start])

    def _rows_from(self, start: int) -> list[dict[str, Any]]:
        if hasattr(frame := self._frame, "iloc"):
            return list(frame.iloc[start : start + _BLOCK_ROWS].to_dict("records"))
        part = frame.slice(start, _BLOCK_ROWS)
        return list(part.to_dicts() if hasattr(part, "to_dicts") else part.to_pylist())

    def _class_names(self) -> dict[str, list[str]]:
        features = self._frame.features if self.decodes_files else {}
        return {name: list(each.names) for name, each in features.items() if hasattr(each, "names")}

    @cached_property
    def columns(self) -> Columns:
        """A column is numeric if its first cell that is not empty holds a number, or a list of them.

        So is a column of texts that are mostly numbers, which is how pandas reads one with a stray word.
        """
        names = list(self[0]) if len(self) else []
        first: dict[str, Any] = {}
        for index in range(min(len(self), _MOST_ROWS_TO_SCAN)):
            first = {name: cell for name, cell in self[index].items() if cell is not None} | first
            if len(first) == len(names):
                break
        texts = [name for name in names if isinstance(first.get(name), str)]
        rows = [self[index] for index in range(min(len(self), _BLOCK_ROWS))] if texts else []
        written = {
            name
            for name in texts
            if 2 * sum(bool(_NUMBER.fullmatch(str(row[name]))) for row in rows) > len(rows)
        }
        numeric = [name for name in names if name in written or _holds_numbers(first.get(name))]
        return {"names": names, "numeric": numeric, "classes": self._class_names()}


class ParquetRows(FrameRows):
    """The rows of a Parquet file. Only a few of its row groups are in memory at once."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        parquet = import_optional(
            "pyarrow.parquet", "pyarrow", extra="parquet", needed_by=path.name, error=InputError
        )
        self._path = path
        try:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise lfs_pointer(path)
        except OSError as error:
            raise unreadable(path, error) from None
        try:
            self._file = parquet.ParquetFile(path)
            notes = json.loads((self._file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        except (OSError, ValueError) as error:
            raise self._damaged(error) from None
        self._features: dict[str, Any] = notes.get("info", {}).get("features", {})
        self._images = [name for name, each in self._features.items() if _kind_of(each) == "Image"]
        sizes = (self._file.metadata.row_group(at).num_rows for at in range(self._file.num_row_groups))
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self._group = lru_cache(_KEPT_GROUPS)(self._file.read_row_group)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = super().__getitem__(index)
        for name in self._images:
            if content := (row.get(name) or {}).get("bytes"):
                row[name] = decode_image(content, Path(f"{self._path}, row {index}"))
        return row

    def _rows_from(self, start: int) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while len(rows) < _BLOCK_ROWS and (at := start + len(rows)) < len(self):
            group = bisect.bisect_right(self._starts, at) - 1
            try:
                rows += (
                    self._group(group).slice(at - self._starts[group], _BLOCK_ROWS - len(rows)).to_pylist()
                )
            except (OSError, ValueError) as error:
                raise self._damaged(error) from None
        return rows

    def _class_names(self) -> dict[str, list[str]]:
        return {
            name: each["names"] for name, each in self._features.items() if _kind_of(each) == "ClassLabel"
        }

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self._path} is no Parquet file, or it is damaged ({error}). Save it again.")


def _kind_of(feature: object) -> str | None:
    return feature.get("_type") if isinstance(feature, dict) else None


def _plain(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Without an index, and with lists for arrays, so that every library gives the same row."""
    return {
        str(name): cell.tolist() if hasattr(cell, "tolist") else cell
        for name, cell in row.items()
        if not _INDEX.fullmatch(str(name))
    }


def _holds_numbers(cell: object) -> bool:
    while isinstance(cell, list) and cell:
        cell = cell[0]
    return isinstance(cell, numbers.Number)
