"""How each named score follows from a table of numbers about samples. Stored files name these."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pytest_infer.measure.scores import average_precision
from pytest_infer.measure.scores.formula import (
    CLASS,
    SAMPLE,
    Formula,
    Table,
    Terms,
    never,
    numbered,
    of_sums,
)
from pytest_infer.measure.similarity import similarity
from pytest_infer.results.measurement import RIGHT

RATIOS = ("precision", "recall", "f1")
AVERAGES = ("macro", "micro", "weighted")
CLASS_SCORES = (*RATIOS, *(f"{name}_{average}" for name in RATIOS for average in AVERAGES))
CLASSES = "recall_micro"
"""The formula of a table that only says each sample's class and the predicted one."""
PARTS = "parts"
"""The formula of a user's metric on parts of the data. A part's first sample stands for the part."""
_INTERSECTION, _UNION = 3, 4


def _mean(sums: Table) -> Any:
    return sums[0] / sums[-1]


def _quotient(sums: Table) -> Any:
    """A row has an amount, such as edits, and the count that it is over, such as words."""
    return sums[0] / sums[1]


def _quotient_or_0(sums: Table) -> Any:
    return _quotient(sums) if sums[1] else 0


def _quotients(sums: Table) -> Table:
    return sums[:-1:2] / sums[1::2]


def _similarity(name: str, sums: Table) -> Any:
    """A row has the energy of the output, of the reference's and of the error, for each output."""
    return min(
        similarity((own + other - error) / 2, own, other, error)[name]
        for own, other, error in np.abs(sums[:-1]).reshape(-1, 3).tolist()
    )


def _part_changes(ours: Table, theirs: Table, count: int) -> Table:
    """A row has a part's total and its size, and may then have the sample's own value."""
    column = 2 if ours.shape[1] == 3 else 0
    return ours[:, column] - theirs[:, column]


def _class_terms(metric: str, table: Table) -> Terms:
    """A row has the label's class and the predicted one."""
    name, _, average = metric.partition("_")
    classes, codes = numbered(table)
    truths, guesses, count = codes[:, 0], codes[:, 1], len(classes)

    def score(sums: Table) -> Any:
        hits, predicted, actual = sums.reshape(3, count)
        if average == "micro":
            return hits.sum() / actual.sum()
        totals = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[name]
        ratios = np.divide(hits, totals, out=np.zeros(count), where=totals > 0)
        if not average:
            return ratios[classes == 1].sum()
        weights = actual if average == "weighted" else predicted + actual > 0
        return (ratios * weights).sum() / weights.sum()

    cells = np.concatenate([truths, count + guesses, 2 * count + truths])
    amounts = np.append(truths == guesses, np.ones(2 * len(table)))
    return Terms(np.tile(np.arange(len(table)), 3), cells, amounts, 3 * count, score)


def _flips(ours: Table, theirs: Table, count: int) -> Table:
    ours_right, theirs_right = (side[:, 0] == side[:, 1] for side in (ours, theirs))
    return np.asarray(ours_right, np.float64) - np.asarray(theirs_right, np.float64)


def _same_labels(ours: Table, theirs: Table) -> bool:
    return bool((ours[:, 0] == theirs[:, 0]).all())


def doubled_ranks(values: Table) -> Table:
    """Twice each value's rank, so that the mean rank of equal values is a whole number."""
    ordered = np.sort(values)
    return np.add(ordered.searchsorted(values), ordered.searchsorted(values, "right"), dtype=np.float64)


def _roc_terms(table: Table) -> Terms:
    """A row has the label, and the rank of the score."""
    levels, ranks = numbered(table[:, 1])

    def score(sums: Table) -> Any:
        negatives, positives = sums.reshape(-1, 2).T
        # The share of pairs that are in the right order. A tie counts as half.
        return (positives * (negatives.cumsum() - negatives / 2)).sum() / (negatives.sum() * positives.sum())

    cells = 2 * ranks + (table[:, 0] > 0)
    return Terms(np.arange(len(table)), cells, np.ones(len(table)), 2 * len(levels), score)


def _placements(table: Table) -> Table:
    """For each sample, the share of the other class's samples with which it is in the right order."""
    is_positive, ranks = table[:, 0] > 0, table[:, 1]
    placements = np.zeros(len(table))
    for own, sign in ((is_positive, 1), (~is_positive, -1)):
        others = np.sort(ranks[~own])
        below = others.searchsorted(ranks[own]) + others.searchsorted(ranks[own], "right")
        placements[own] = sign * below / max(1, 2 * len(others))
    return placements


def _iou_terms(table: Table) -> Terms:
    """After its first columns, a row has the pixels of a class's intersection and of its union."""
    classes, codes = numbered(table[:, CLASS])

    def score(sums: Table) -> Any:
        intersections, unions = sums.reshape(2, -1)
        return (intersections[unions > 0] / unions[unions > 0]).sum() / (unions > 0).sum()

    cells, amounts = np.append(codes, len(classes) + codes), table[:, _INTERSECTION:].T.ravel()
    return Terms(np.tile(np.arange(len(table)), 2), cells, amounts, 2 * len(classes), score)


def _iou_changes(ours: Table, theirs: Table, count: int) -> Table:
    both = np.concatenate([ours, theirs])
    codes = numbered(both[:, CLASS])[1]
    intersections, unions = (np.bincount(codes, both[:, each])[codes] for each in (_INTERSECTION, _UNION))
    effects = (both[:, _INTERSECTION] - both[:, _UNION] * intersections / unions) / unions
    samples, ends = both[:, SAMPLE].astype(np.intp), (slice(len(ours)), slice(len(ours), None))
    own, other = (np.bincount(samples[end], effects[end], count) for end in ends)
    return np.subtract(own, other, dtype=np.float64)


FORMULAS = {
    **dict.fromkeys((RIGHT, "mean"), of_sums(_mean, 1)),
    "sum": of_sums(lambda sums: sums[0], 1),
    **dict.fromkeys(("mae", "wer", "cer"), of_sums(_quotient, 2)),
    "rmse": of_sums(lambda sums: np.sqrt(_quotient(sums)), 2),
    "perplexity": of_sums(lambda sums: np.exp(_quotient(sums)), 2),
    "retrieval": of_sums(_quotient, 2, mixes=never, stands_alone=False),
    PARTS: of_sums(_quotient, 1, changes=_part_changes, mixes=never, stands_alone=False, repeats=True),
    **{
        name: Formula(
            terms=partial(_class_terms, name),
            columns=2,
            changes=_flips,
            mixes=_same_labels,
            class_columns=(0, 1),
        )
        for name in CLASS_SCORES
    },
    "auc": Formula(
        terms=_roc_terms,
        columns=2,
        changes=lambda ours, theirs, count: _placements(ours) - _placements(theirs),
        # A rank means little beside those of another pass.
        mixes=never,
        ranked=lambda table: np.column_stack([table[:, 0], doubled_ranks(table[:, 1])]),
    ),
    "miou": Formula(terms=_iou_terms, columns=5, changes=_iou_changes, by_class=True, class_columns=(CLASS,)),
    **average_precision.FORMULAS,
    **{name: of_sums(partial(_similarity, name), 3, repeats=True) for name in ("cosine", "sqnr_db")},
    **dict.fromkeys(
        ("top1_agreement", "equal_share"), of_sums(lambda sums: _quotients(sums).min(), 2, repeats=True)
    ),
    "kl_divergence": of_sums(lambda sums: _quotients(sums).max(), 2, repeats=True),
    **dict.fromkeys(("box_f1", "box_precision", "box_recall", "box_iou"), of_sums(_quotient_or_0, 2)),
}
