"""Finds the samples that two scores share, by their hashes, and gives each score on those alone."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.per_sample import Evaluate, SampleValues, by_formula
from pytest_infer.results.measurement import HASH_BYTES, Score, ScoredOn
from pytest_infer.verdicts.scores.pair import ScorePair

# Shared samples are evidence if they reach one of these counts, and its share of the candidate's samples.
_ENOUGH = ((100, 0.0), (10, 0.1), (3, 0.5))


@dataclass(frozen=True)
class SharedSamples:
    """Where the shared samples are among each side's, in the candidate's order."""

    ours: Sequence[int]
    theirs: Sequence[int]

    @classmethod
    def of(cls, ours: ScoredOn, theirs: ScoredOn) -> SharedSamples | None:
        """None if they are too few to show anything. Copies of one sample pair up in their order."""
        unpaired = defaultdict(list)
        for position, each in reversed(list(enumerate(_hashes(theirs)))):
            unpaired[each].append(position)
        hashes = _hashes(ours)
        pairs = [(at, unpaired[each].pop()) for at, each in enumerate(hashes) if unpaired.get(each)]
        are_all = 0 < len(pairs) == ours.samples == theirs.samples
        if are_all or any(len(pairs) >= max(count, share * len(hashes)) for count, share in _ENOUGH):
            return cls(*zip(*pairs, strict=True))
        return None

    @property
    def remark(self) -> str:
        return f" on the {len(self.ours)} samples that both scored"

    def narrowed(self, score: Score, evaluate: Evaluate = by_formula) -> Score | None:
        """A score of the candidate's data, on the shared samples. None if its values do not give that."""
        return score if len(self.ours) == score.on.samples else self._among(score, self.ours, evaluate)

    def sides(
        self,
        ours: Score,
        theirs: Score,
        evaluate: Evaluate = by_formula,
        score_again: Callable[[], Score | None] = lambda: None,
    ) -> tuple[Score, Score] | None:
        """Both scores on the shared samples, if they can be had.

        `score_again` scores the candidate on those alone, for a score that has no values by sample.
        """
        has_all_theirs = len(self.theirs) == theirs.on.samples
        # A callable may have changed, so its stored value says more than its value of stored predictions.
        if _have_one_formula(ours, theirs) and not (has_all_theirs and evaluate is not by_formula):
            own, saved = self._among(ours, self.ours, evaluate), self._among(theirs, self.theirs, evaluate)
            if own and saved:
                return own, saved
        if has_all_theirs and (own := self.narrowed(ours, evaluate) or score_again()):
            in_our_order = theirs.per_sample and _rows(theirs).take(self.theirs).packed()
            return own, replace(theirs, per_sample=in_our_order)
        return None

    def pair(self, ours: Score, theirs: Score, evaluate: Evaluate = by_formula) -> ScorePair | None:
        """Both scores' values on the shared samples. The candidate may have scored only those."""
        has_more = ours.on.samples != len(self.ours)
        own = _some_rows(ours, self.ours if has_more else range(len(self.ours)))
        saved = _some_rows(theirs, self.theirs)
        return ScorePair.of_rows(own, saved, self.ours, ours.better, evaluate) if own and saved else None

    def overlaid(self, score: Score, theirs: Score, evaluate: Evaluate = by_formula) -> Score | None:
        """A score of the candidate's data, with the baseline's results in place on the shared samples."""
        if not _have_one_formula(score, theirs):
            return None
        rows = _rows(score)
        own, saved = rows.take(self.ours), _rows(theirs).take(self.theirs).numbered_as(rows)
        if not own.is_like(saved) or (rows.traits and not rows.traits.mixes(own.table, saved.table)):
            return None
        rows = rows.with_samples(self.ours, saved)
        value = evaluate(rows, range(rows.count))
        return None if value is None else replace(score, value=value, per_sample=rows.packed())

    def _among(self, score: Score, positions: Sequence[int], evaluate: Evaluate) -> Score | None:
        if (rows := _some_rows(score, positions)) is None or (value := evaluate(rows, self.ours)) is None:
            return None
        return replace(score, value=value, per_sample=rows.packed(), on=ScoredOn(samples=len(positions)))


def _have_one_formula(ours: Score, theirs: Score) -> bool:
    return bool(
        ours.per_sample and theirs.per_sample and ours.per_sample.formula == theirs.per_sample.formula
    )


def _some_rows(score: Score, positions: Sequence[int]) -> SampleValues | None:
    """None if a sample's values would be others without the samples that are left out."""
    if score.per_sample is None:
        return None
    rows = _rows(score)
    stands_alone = rows.traits is None or rows.traits.stands_alone
    return rows.take(positions) if stands_alone or len(positions) == rows.count else None


def _rows(score: Score) -> SampleValues:
    assert score.per_sample
    return SampleValues.unpacked(score.per_sample, score.on.samples or 0)


def _hashes(on: ScoredOn) -> list[bytes]:
    if on.hashes is None:
        return []
    try:
        data = base64.b64decode(on.hashes, validate=True)
    except ValueError:
        data = b""
    if not on.samples or len(data) != HASH_BYTES * on.samples:
        raise InputError("The baseline's hashes of its samples are damaged. Restore the file, or save anew.")
    return [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]
