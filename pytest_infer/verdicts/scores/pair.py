"""Both sides' values of one score on the same samples, and what they show together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure.scores.formula import Positions, Table, Terms
from pytest_infer.measure.scores.formulas import PARTS
from pytest_infer.measure.scores.groups import Group
from pytest_infer.measure.scores.per_sample import Evaluate, SampleValues, by_formula
from pytest_infer.results.measurement import RIGHT, Score
from pytest_infer.verdicts.scores import chance
from pytest_infer.verdicts.scores.chance import Chance

# The number of swaps goes by the size of the data, and never by the clock, so a verdict always repeats.
# These are the fewest, the most, and how many numbers all swaps together may touch.
_SWAPS = (100, 1000, 2 * 10**6)
_SWAPS_OF_A_CALLABLE = (30, 200, 10**6)
_SAMPLES_TRIED, _NEIGHBOURS = 300, 200
# Another machine's rounding moves every sample a little, which is no sign of another model.
_NEGLIGIBLE = 1e-4
_SLOPE_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class ScorePair:
    """Get one from `ScorePair.of` or `ScorePair.of_rows`."""

    ours: SampleValues
    theirs: SampleValues
    positions: Positions
    """Where the samples are among all that the candidate scored."""
    sign: int
    """1 if a higher score is better, and else -1."""
    evaluate: Evaluate

    @classmethod
    def of(
        cls,
        ours: Score,
        theirs: Score,
        positions: Sequence[int] | None = None,
        evaluate: Evaluate = by_formula,
    ) -> ScorePair | None:
        """The pair of two scores on the same samples. None if they lack values that can be paired."""
        if not (ours.per_sample and theirs.per_sample and ours.on.samples == theirs.on.samples):
            return None
        if not (count := ours.on.samples):
            return None
        sides = (SampleValues.unpacked(each, count) for each in (ours.per_sample, theirs.per_sample))
        return cls.of_rows(next(sides), next(sides), positions or range(count), ours.better, evaluate)

    @classmethod
    def of_rows(
        cls,
        ours: SampleValues,
        theirs: SampleValues,
        positions: Sequence[int],
        better: str,
        evaluate: Evaluate,
    ) -> ScorePair | None:
        if not ours.is_like(theirs) or (ours.traits is None and evaluate is by_formula):
            return None
        if ours.formula == PARTS and not np.array_equal(ours.table[:, 1::2], theirs.table[:, 1::2]):
            return None
        theirs = theirs.numbered_as(ours)
        ours = replace(ours, names=theirs.names)
        return cls(ours, theirs, np.asarray(positions, np.intp), -1 if better == "lower" else 1, evaluate)

    def within(self, group: Group) -> ScorePair:
        ours, theirs = group.of(self.ours), group.of(self.theirs)
        return replace(self, ours=ours, theirs=theirs, positions=self.positions[group.positions])

    @cached_property
    def values(self) -> tuple[float, float] | None:
        """The candidate's score and the baseline's, if both have one."""
        value, before = (self.evaluate(each, self.positions.tolist()) for each in (self.ours, self.theirs))
        return None if value is None or before is None else (value, before)

    @cached_property
    def _tables(self) -> tuple[Table, Table]:
        ranked = self.ours.traits.ranked if self.ours.traits else lambda table: table
        return ranked(self.ours.table), ranked(self.theirs.table)

    @cached_property
    def _differs(self) -> NDArray[np.bool_]:
        if self.ours.is_by_class:
            return np.not_equal(self.gains, 0)
        ours, theirs = (each[:, :2] if self.ours.formula == PARTS else each for each in self._tables)
        return np.asarray((ours != theirs).any(axis=1))

    @cached_property
    def differing(self) -> int:
        """How many samples have another result on each side."""
        return 0 if np.array_equal(self.ours.table, self.theirs.table) else int(self._differs.sum())

    @cached_property
    def gains(self) -> Table:
        """How much better the candidate did on each sample, on a scale of its own."""
        (ours, theirs), traits = self._tables, self.ours.traits
        if traits is None:
            changes = self._changes_by_callable()
        elif traits.changes:
            changes = traits.changes(ours, theirs, self.ours.count)
        else:
            changes = (ours - theirs) @ _slopes(traits.terms(np.concatenate([ours, theirs])))[:-1]
        changes = np.nan_to_num(changes)
        return self.sign * np.where(np.abs(changes) > _NEGLIGIBLE * np.abs(changes).max(), changes, 0)

    @cached_property
    def chance(self) -> Chance | None:
        """None if no sample differs, or if a callable gives no score of the swapped results."""
        if not self.differing or self.values is None:
            return None
        if self.ours.formula == RIGHT:
            lost = int((self.gains < 0).sum())
            return chance.mcnemar(lost, self.differing - lost, self.ours.count)
        change_after, cost = self._by_terms() if self.ours.traits else (self._by_callable, self.ours.count)
        fewest, most, work = _SWAPS if self.ours.traits else _SWAPS_OF_A_CALLABLE
        # Unlike numpy's newer generators, this one is promised to give the same numbers in every release.
        coins = np.random.RandomState(0)
        with np.errstate(all="ignore"):
            draws = [
                change_after(coins.randint(2, size=self.ours.count, dtype=np.bool_))
                for _ in range(min(max(work // cost, fewest), most))
            ]
        return chance.from_swaps(self.values[0] - self.values[1], np.array(draws, float), self.differing)

    def _by_terms(self) -> tuple[Callable[[NDArray[np.bool_]], float], int]:
        """A function that gives the change after swapping some samples, and the size of its work."""
        assert self.ours.traits
        ours, theirs = self._tables
        both = np.concatenate([ours, theirs])
        terms, is_by_class = self.ours.traits.terms(both), self.ours.is_by_class
        is_ours = terms.rows < len(ours)
        samples = both[terms.rows, 0].astype(np.intp) if is_by_class else terms.rows % len(ours)
        own, other = terms.sums(is_ours), terms.sums(~is_ours)
        moves = np.ones(len(samples), bool) if is_by_class else self._differs[samples]
        samples, cells, amounts = (
            samples[moves],
            terms.cells[moves],
            (terms.amounts * (2 * is_ours - 1))[moves],
        )

        def change_after(swapped: NDArray[np.bool_]) -> float:
            moved = np.bincount(cells, amounts * swapped[samples], terms.size)
            return float(terms.score(own - moved) - terms.score(other + moved))

        return change_after, len(samples) + 5 * terms.size + self.ours.count // 10

    def _by_callable(self, swapped: NDArray[np.bool_]) -> float:
        value, before = (
            self.evaluate(
                replace(self.ours, table=np.where(swapped[:, None], *tables)), self.positions.tolist()
            )
            for tables in (self._tables[::-1], self._tables)
        )
        return np.nan if value is None or before is None else value - before

    def _changes_by_callable(self) -> Table:
        """Swaps one prediction at a time, among its neighbours only, since a call on all takes long.

        The predictions that moved furthest are tried first.
        """
        (ours, theirs), count = self._tables, self.ours.count
        distances = np.abs(ours - theirs)[:, 0]
        if not (ours % 1).any():
            distances = np.sign(distances) * (1 + np.random.RandomState(0).random_sample(count))
        changes, stride = np.zeros(count), max(1, count // _NEIGHBOURS)
        before: dict[int, float | None] = {}
        for sample in np.argsort(-distances, kind="stable")[: min(self.differing, _SAMPLES_TRIED)].tolist():
            near = np.arange(sample % stride, count, stride)
            rows, positions = self.theirs.take(near), self.positions[near].tolist()
            if near[0] not in before:
                before[near[0]] = self.evaluate(rows, positions)
            rows.table[sample // stride] = ours[sample]
            if (value := self.evaluate(rows, positions)) is not None and (old := before[near[0]]) is not None:
                changes[sample] = value - old
        return changes


def _slopes(terms: Terms) -> Table:
    """How the score moves with each sum."""
    sums = terms.sums()
    steps = np.where(sums, np.abs(sums) * _SLOPE_STEP, 1)
    with np.errstate(all="ignore"):
        moved = np.array([terms.score(sums + step) for step in np.diag(steps)], float)
        return np.asarray(np.nan_to_num((moved - terms.score(sums)) / steps), np.float64)


@dataclass(frozen=True)
class Family:
    """The scores that one call gave, which share the risk of a false alarm."""

    pairs: Sequence[ScorePair]
    share: float = 1
    """Their part of the whole case's risk."""

    @cached_property
    def level(self) -> float:
        return chance.corrected(chance.LEVEL * self.share, (pair.differing for pair in self.pairs))

    def has_any(self, sign: int) -> bool:
        """True if a sample gained in some score, or with a sign of -1, lost."""
        return any(pair.differing and (sign * pair.gains > 0).any() for pair in self.pairs)
