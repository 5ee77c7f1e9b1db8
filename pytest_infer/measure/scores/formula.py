"""What a formula is: a way from a table of numbers about samples to a score.

Every score is a function of some sums. `Terms` says what each row adds to which sum. The score of any mix of
two passes' rows is then one `bincount` away, which is what makes a permutation test quick.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Positions = NDArray[np.intp]

SAMPLE, CLASS, LABELLED = 0, 1, 2
"""The first columns of a table by class: a sample's position, a class, and its count in the label."""


class Terms(NamedTuple):
    """Row `rows[k]` of a table adds `amounts[k]` to sum number `cells[k]`, of `size` sums."""

    rows: Positions
    cells: Positions
    amounts: Table
    size: int
    score: Callable[[Table], Any]
    """Takes the sums. It gives NaN or infinity if they have no score."""

    def sums(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> Table:
        return np.bincount(self.cells[chosen], self.amounts[chosen], self.size).astype(np.float64)


@dataclass(frozen=True, kw_only=True)
class Formula:
    """One row of `FORMULAS`. The defaults suit a score that is a function of its columns' sums."""

    terms: Callable[[Table], Terms]
    columns: int
    changes: Callable[[Table, Table, int], Table] | None = None
    """How much each of a count of samples raises the first table's score over the second's.

    Only the signs and the order matter. None means the slope of the score at the sums.
    """
    mixes: Callable[[Table, Table], bool] = lambda ours, theirs: True
    """Given two passes' rows of the same samples: true if a baseline may store some rows of each."""
    ranked: Callable[[Table], Table] = lambda table: table
    """Numbers a table's ranks afresh, so that some rows of two passes are on one scale."""
    repeats: bool = False
    """True if a row has those columns again for each output."""
    by_class: bool = False
    """True if a sample has any number of rows, which start with SAMPLE, CLASS and LABELLED."""
    class_columns: tuple[int, ...] = ()
    stands_alone: bool = True
    """False if a sample's row depends on which other samples were scored, as a query's rank does."""


def of_sums(score: Callable[[Table], Any], columns: int, **traits: Any) -> Formula:
    """A formula whose `score` takes the sum of each column, and last the count of rows."""

    def terms(table: Table) -> Terms:
        count, size = len(table), table.shape[1] + 1
        amounts = np.column_stack([table, np.ones(count)]).ravel()
        return Terms(np.repeat(np.arange(count), size), np.tile(np.arange(size), count), amounts, size, score)

    return Formula(terms=terms, columns=columns, **traits)


def never(ours: Table, theirs: Table) -> bool:
    return False


def numbered(values: NDArray[Any]) -> tuple[NDArray[Any], Positions]:
    """The distinct values in order, and the place of each value among those."""
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    return distinct, places.reshape(values.shape)
