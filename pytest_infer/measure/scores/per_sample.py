"""What a score keeps of each sample, so that it can be computed again on any choice of them."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.formulas import FORMULAS, Table
from pytest_infer.results.measurement import RIGHT, PackedValues

MAX_CELLS = 2**24
"""A larger table is not stored, and none is read."""
_CELL_BYTES = 4
_WHOLE, _FRACTION = "<i4", "<f4"


@dataclass(frozen=True)
class SampleValues:
    """A table with a row for each sample, and the name of the formula that makes a score of it."""

    formula: str
    table: Table

    @classmethod
    def of(cls, formula: str, *columns: ArrayLike) -> SampleValues:
        return cls(formula, np.column_stack(columns).astype(np.float64))

    def take(self, positions: Sequence[int]) -> SampleValues:
        """The rows at these positions, which may repeat."""
        return replace(self, table=self.table[np.asarray(positions, np.intp)])

    def value(self) -> float | None:
        """The score of these rows. None if they have none, as rows of one class have no AUC."""
        if (formula := FORMULAS.get(self.formula)) is None:
            return None
        with np.errstate(all="ignore"):
            value = float(formula.compute(self.table))
        return value if math.isfinite(value) else None

    def packed(self) -> PackedValues | None:
        """The table as short text, with fractions rounded to 32 bits. None if it is too large for that."""
        if self.table.size > MAX_CELLS or not (np.abs(self.table) <= np.finfo(np.float32).max).all():
            return None
        if self.formula == RIGHT:
            data = np.packbits(self.table[:, 0] > 0).tobytes()
        else:
            data = b"".join(map(_column_bytes, self.table.T))
        return PackedValues(self.formula, base64.b64encode(zlib.compress(data)).decode())

    @classmethod
    def unpacked(cls, packed: PackedValues, count: int) -> SampleValues:
        """The reverse of `packed`, for a table of `count` rows."""
        try:
            table = _read_table(packed, count)
        except (ValueError, zlib.error):
            raise InputError(
                "The baseline's record of each sample's result is damaged. Restore the file, or save anew."
            ) from None
        return cls(packed.formula, table)


def _column_bytes(column: Table) -> bytes:
    """A flag, and then the first byte of each cell, the second, and so on, which deflates best."""
    is_whole = bool(((column % 1 == 0) & (np.abs(column) < 2**31)).all())
    cells = column.astype(_WHOLE if is_whole else _FRACTION)
    return bytes([is_whole]) + cells.view(np.uint8).reshape(-1, _CELL_BYTES).T.tobytes()


def _read_column(data: Any) -> Table:
    cells = data[1:].reshape(_CELL_BYTES, -1).T.tobytes()
    with np.errstate(invalid="ignore"):
        return np.frombuffer(cells, _WHOLE if data[0] else _FRACTION).astype(np.float64)


def _read_table(packed: PackedValues, count: int) -> Table:
    if not 0 < count <= MAX_CELLS:
        raise ValueError("too many rows")
    formula = FORMULAS.get(packed.formula)
    columns, repeats = (formula.columns, formula.repeats) if formula else (1, False)
    column_bytes = math.ceil(count / 8) if packed.formula == RIGHT else 1 + _CELL_BYTES * count
    stream = zlib.decompressobj()
    most_bytes = column_bytes * (MAX_CELLS // count if repeats else columns)
    data = stream.decompress(base64.b64decode(packed.text, validate=True), most_bytes + 1)
    by_column = np.frombuffer(data, np.uint8).reshape(-1, column_bytes)
    if not stream.eof or not 0 < len(data) <= most_bytes or len(by_column) % columns:
        raise ValueError("a wrong length")
    if packed.formula == RIGHT:
        return np.unpackbits(by_column[0], count=count)[:, None].astype(np.float64)
    table = np.column_stack(list(map(_read_column, by_column)))
    if not np.isfinite(table).all():
        raise ValueError("not finite")
    return table
