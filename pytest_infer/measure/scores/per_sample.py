"""What a score keeps of each sample, so that it can be computed again on any choice of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from pytest_infer.errors import InputError
from pytest_infer.measure.scores import packing
from pytest_infer.measure.scores.formula import CLASS, SAMPLE, Formula, Positions, Table
from pytest_infer.measure.scores.formulas import CLASSES, FORMULAS
from pytest_infer.results.measurement import RIGHT, PackedValues

ANSWERS, SLICES = "answers", "slices"
"""These name tables that give no score: of one answer for each sample, and of its slice under each key."""
Name = str | int


@dataclass(frozen=True)
class SampleValues:
    """A table about `count` samples, and the name of the formula that makes a score of it."""

    formula: str
    table: Table
    """A row for each sample. If the formula is by class, any number of rows for each, in their order."""
    count: int
    names: tuple[Name, ...] = ()
    """What the numbers of classes, slices or texts stand for. With no names, a number is the class itself."""
    answers: SampleValues | None = None
    """What the model answered for each sample, which a failure shows."""

    @classmethod
    def of(cls, formula: str, *columns: ArrayLike, names: Sequence[Name] = ()) -> SampleValues:
        """A table with a row for each sample."""
        table = np.column_stack(columns).astype(np.float64)
        return cls(formula, table, len(table), tuple(names))

    @property
    def traits(self) -> Formula | None:
        """None for the predictions behind a user's metric, which only that metric can score."""
        return FORMULAS.get(self.formula)

    @property
    def is_by_class(self) -> bool:
        return bool(self.traits and self.traits.by_class)

    @cached_property
    def owners(self) -> Positions:
        """The position of each row's sample."""
        return self.table[:, SAMPLE].astype(np.intp) if self.is_by_class else np.arange(self.count)

    @cached_property
    def _first_rows(self) -> Positions:
        return self.owners.searchsorted(np.arange(self.count + 1))

    def take(self, positions: Sequence[int] | Positions) -> SampleValues:
        """The samples at these positions, which may repeat."""
        chosen = np.asarray(positions, np.intp)
        answers = self.answers and self.answers.take(chosen)
        if not self.is_by_class:
            return replace(self, table=self.table[chosen], count=len(chosen), answers=answers)
        starts = self._first_rows[chosen]
        sizes = self._first_rows[chosen + 1] - starts
        table = self.table[np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())]
        table[:, SAMPLE] = np.repeat(np.arange(len(chosen)), sizes)
        return replace(self, table=table, count=len(chosen), answers=answers)

    def of_classes(self, numbers: Sequence[float], *, invert: bool = False) -> SampleValues:
        """Of a table by class, the rows of these classes, or with `invert` of the others."""
        return replace(self, table=self.table[np.isin(self.table[:, CLASS], numbers, invert=invert)])

    def joined(self, other: SampleValues) -> SampleValues:
        """Of two tables by class on the same samples, the rows of both."""
        table = np.concatenate([self.table, other.table])
        return replace(self, table=table[np.argsort(table[:, SAMPLE], kind="stable")], names=other.names)

    def with_samples(self, positions: Sequence[int] | Positions, other: SampleValues) -> SampleValues:
        """These, with another table's samples in the place of those at `positions`."""
        chosen, other = np.asarray(positions, np.intp), other.numbered_as(self)
        if self.is_by_class:
            moved = other.table.copy()
            moved[:, SAMPLE] = chosen[other.owners]
            kept = replace(self, table=self.table[~np.isin(self.owners, chosen)])
            return kept.joined(replace(other, table=moved))
        table, answers = self.table.copy(), None
        table[chosen] = other.table
        if self.answers and other.answers and self.answers.is_like(other.answers):
            answers = self.answers.with_samples(chosen, other.answers)
        return replace(self, table=table, names=other.names, answers=answers)

    def is_like(self, other: SampleValues) -> bool:
        """True if the rows of both mean the same."""
        same_columns = self.table.shape[1] == other.table.shape[1]
        return self.formula == other.formula and same_columns and bool(self.names) == bool(other.names)

    def numbered_as(self, other: SampleValues) -> SampleValues:
        """These, with each name under the number that it has in another table. Further names come last."""
        if not self.names or self.names == other.names:
            return self
        numbers = {name: at for at, name in enumerate(dict.fromkeys([*other.names, *self.names]))}
        # The last is for -1, which stands for any answer that is not a class.
        renumbered, table = np.array([*(numbers[name] for name in self.names), -1]), self.table.copy()
        for column in self._named_columns:
            table[:, column] = renumbered[table[:, column].astype(np.intp)]
        return replace(self, table=table, names=tuple(numbers))

    @property
    def _named_columns(self) -> Sequence[int]:
        return self.traits.class_columns if self.traits else range(self.table.shape[1])

    def name_of(self, number: float) -> Name | None:
        """What a cell of a class, a slice or a text stands for. None if that was not kept."""
        if not self.names:
            return int(number)
        return self.names[int(number)] if number >= 0 else None

    def value(self) -> float | None:
        """The score of these rows. None if they have none, as rows of one class have no AUC."""
        if self.traits is None or not len(self.table):
            return None
        terms = self.traits.terms(self.table)
        with np.errstate(all="ignore"):
            value = float(terms.score(terms.sums()))
        return value if math.isfinite(value) else None

    def packed(self) -> PackedValues | None:
        """The table as short text, with fractions rounded to 32 bits. None if it is too large for that."""
        answers = self.answers.packed() if self.answers else None
        if self.formula == RIGHT:
            text: str | None = packing.of_bits(self.table[:, 0])
        else:
            table = self.table.copy()
            if self.is_by_class:
                table[:, SAMPLE] = np.diff(table[:, SAMPLE], prepend=0)
            text = packing.of_table(table, self.names)
        return PackedValues(self.formula, text, answers.text if answers else None) if text else None

    @classmethod
    def unpacked(cls, packed: PackedValues, count: int) -> SampleValues:
        """The reverse of `packed`, for a table of `count` samples."""
        try:
            rows = cls._read(packed.formula, packed.text, count)
            return (
                replace(rows, answers=cls._read(ANSWERS, packed.answers, count)) if packed.answers else rows
            )
        except ValueError:
            raise InputError(
                "The baseline's record of each sample's result is damaged. Restore the file, or save anew."
            ) from None

    @classmethod
    def _read(cls, formula: str, text: str, count: int) -> SampleValues:
        if formula == RIGHT:
            return cls.of(RIGHT, packing.bits(text, count))
        table, names = packing.table(text)
        width = table.shape[1]
        rows = cls(CLASSES if (formula, width) == (ANSWERS, 2) else formula, table, count, names)
        columns, repeats = (
            (rows.traits.columns, rows.traits.repeats) if rows.traits else (1, formula == SLICES)
        )
        if rows.is_by_class:
            steps, table[:, SAMPLE] = table[:, SAMPLE].copy(), table[:, SAMPLE].cumsum()
            fits = (steps >= 0).all() and table[:, SAMPLE].max(initial=0) < count
        else:
            fits = len(table) == count
        if not fits or (width % columns if repeats else width != columns):
            raise ValueError("a wrong shape")
        named = table[:, list(rows._named_columns)]
        if names and not ((named >= -1) & (named < len(names))).all():
            raise ValueError("a number with no name")
        return rows


Evaluate = Callable[[SampleValues, Sequence[int]], float | None]
"""Gives the score of some rows. It is also told where their samples are among the candidate's."""


def by_formula(rows: SampleValues, positions: Sequence[int]) -> float | None:
    return rows.value()
