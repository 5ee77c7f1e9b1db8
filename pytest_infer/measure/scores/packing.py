"""Turns a table of numbers into short text for a stored file, and back. Damaged text raises ValueError."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from pytest_infer.measure.scores.formula import Table

MAX_CELLS = 2**25
"""A larger table is not stored, and none is read."""
_CELL_BYTES = 4
_MAX_NAMES_BYTES = 2**26
_WHOLE, _FRACTION = "<i4", "<f4"


def of_bits(column: Table) -> str:
    return _as_text(np.packbits(column > 0).tobytes())


def bits(text: str, count: int) -> Any:
    if not 0 < count <= MAX_CELLS or len(data := _as_bytes(text, count)) != math.ceil(count / 8):
        raise ValueError("a wrong length")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count)


def of_table(values: Table, names: Sequence[str | int]) -> str | None:
    """A line of JSON with the count of rows and the names, and then each column. None if it is too large."""
    header = json.dumps([len(values), list(names)]).encode() + b"\n"
    fits = values.size <= MAX_CELLS and len(header) <= _MAX_NAMES_BYTES
    if not fits or not (np.abs(values) <= np.finfo(np.float32).max).all():
        return None
    return _as_text(b"".join([header, *map(_column_bytes, values.T)]))


def table(text: str) -> tuple[Table, tuple[str | int, ...]]:
    header, _, data = _as_bytes(text, _MAX_NAMES_BYTES + _CELL_BYTES * MAX_CELLS).partition(b"\n")
    try:
        rows, names = msgspec.convert(json.loads(header), tuple[int, tuple[str | int, ...]])
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    if not 0 < rows <= MAX_CELLS:
        raise ValueError("a wrong count of rows")
    by_column = np.frombuffer(data, np.uint8).reshape(-1, 1 + _CELL_BYTES * rows)
    values = np.column_stack(list(map(_read_column, by_column)))
    if not np.isfinite(values).all():
        raise ValueError("not finite")
    return values, names


def _as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _as_bytes(text: str, most_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(text, validate=True), most_bytes + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if not stream.eof:
        raise ValueError("cut short, or too long")
    return data


def _column_bytes(column: Table) -> bytes:
    """A flag, and then the first byte of each cell, the second, and so on, which deflates best."""
    is_whole = bool(((column % 1 == 0) & (np.abs(column) < 2**31)).all())
    cells = column.astype(_WHOLE if is_whole else _FRACTION)
    return bytes([is_whole]) + cells.view(np.uint8).reshape(-1, _CELL_BYTES).T.tobytes()


def _read_column(data: Any) -> Table:
    cells = data[1:].reshape(_CELL_BYTES, -1).T.tobytes()
    with np.errstate(invalid="ignore"):
        return np.frombuffer(cells, _WHOLE if data[0] else _FRACTION).astype(np.float64)
