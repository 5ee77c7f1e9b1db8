"""The classes and the slices of a score's samples, and the scores of the worst of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_infer.measure.scores.formula import CLASS, LABELLED, Positions, Table, numbered
from pytest_infer.measure.scores.formulas import CLASSES, PARTS
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.wording import counted


@dataclass(frozen=True)
class Group:
    """One class or one slice."""

    title: str
    size: str
    """Its count in words, such as "40 boxes"."""
    positions: Positions
    """Its samples. For a class of a table by class, all samples, since any may have a false answer."""
    number: float | None = None
    """The class, in a table by class."""
    key: int = 0
    """Which of the keys of `by=` gave it."""

    def of(self, rows: SampleValues) -> SampleValues:
        """The group's part of a table."""
        if self.number is not None:
            return rows.of_classes([self.number])
        if rows.formula == PARTS:
            rows = replace(rows, table=rows.table[:, 2 * self.key : 2 * self.key + 2])
        return rows.take(self.positions)


def groups_of(rows: SampleValues, slices: SampleValues | None) -> list[Group]:
    """The slices, or if there are none the classes that the labels have."""
    if slices:
        return [
            Group(f"slice {slices.name_of(number)}", counted(len(found), "sample"), found, key=key)
            for key, column in enumerate(slices.table.T)
            for number, found in _positions_by_value(column)
        ]
    if rows.is_by_class:
        labels, everywhere = rows.table[rows.table[:, LABELLED] > 0], np.arange(rows.count)
        return [
            Group(f"class {rows.name_of(number)!r}", _size(rows.formula, labels[found]), everywhere, number)
            for number, found in _positions_by_value(labels[:, CLASS])
        ]
    if rows.answers is None or rows.answers.formula != CLASSES:
        return []
    return [
        Group(f"class {rows.answers.name_of(number)!r}", counted(len(found), "sample"), found)
        for number, found in _positions_by_value(rows.answers.table[:, 0])
    ]


def values_of(groups: Iterable[Group], rows: SampleValues) -> list[float]:
    """The score of each group that has one."""
    rows = replace(rows, answers=None)
    values = (group.of(rows).value() for group in groups)
    return [value for value in values if value is not None]


def with_groups(rows: SampleValues, groups: Sequence[Group], other: SampleValues) -> SampleValues:
    """`rows`, with what another table on the same samples has for these groups."""
    other = other.numbered_as(rows)
    if numbers := [group.number for group in groups if group.number is not None]:
        return rows.of_classes(numbers, invert=True).joined(other.of_classes(numbers))
    positions = np.unique(np.concatenate([group.positions for group in groups]))
    return rows.with_samples(positions, other.take(positions))


def _positions_by_value(column: Table) -> Iterable[tuple[float, Positions]]:
    values, places = numbered(column)
    parts = np.split(np.argsort(places, kind="stable"), np.bincount(places).cumsum()[:-1])
    return zip(values.tolist(), parts, strict=False)


def _size(formula: str, labels: Table) -> str:
    if formula == "miou":
        return counted(len(labels), "sample")
    return counted(int(labels[:, LABELLED].sum()), "box", "boxes")
