"""How each named score follows from a table with a row for each sample. Stored files name these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure.similarity import similarity
from pytest_infer.results.measurement import RIGHT

Table = NDArray[np.float64]
RATIOS = ("precision", "recall", "f1")
AVERAGES = ("macro", "micro", "weighted")
CLASS_SCORES = (*RATIOS, *(f"{name}_{average}" for name in RATIOS for average in AVERAGES))


class Formula(NamedTuple):
    compute: Callable[[Table], Any]
    """Gives NaN or infinity for rows that have no score."""
    columns: int
    mixes: Callable[[Table, Table], bool] = lambda ours, theirs: True
    """Given two passes' rows of the same samples: true if one table may hold rows of both."""
    repeats: bool = False
    """True if a row has those columns again for each class, or for each output."""


def _quotient(table: Table) -> Any:
    """A row has an amount, such as edits, and the count that it is over, such as words."""
    return table[:, 0].sum() / table[:, 1].sum()


def _quotient_or_0(table: Table) -> Any:
    return _quotient(table) if table[:, 1].any() else 0


def _lowest_quotient(table: Table) -> Any:
    amounts, counts = table.sum(axis=0).reshape(-1, 2).T
    return (amounts / counts).min()


def _similarity(name: str, table: Table) -> Any:
    """A row has the energy of the output, of the reference's and of the error, for each output."""
    energies = np.abs(table).sum(axis=0).reshape(-1, 3).tolist()
    return min(
        similarity((own + other - error) / 2, own, other, error)[name] for own, other, error in energies
    )


def _class_score(metric: str, table: Table) -> Any:
    """A row has the label's class, and then 0 if that was predicted, or else the predicted class plus 1."""
    name, _, average = metric.partition("_")
    truths, is_right = table[:, 0], table[:, 1] == 0
    if average == "micro":
        return is_right.mean()
    guesses = np.where(is_right, truths, table[:, 1] - 1)
    classes, codes = np.unique(np.append(truths, guesses), return_inverse=True)
    of_truths, of_guesses = np.split(codes, 2)
    hits, predicted, actual = (
        np.bincount(each, minlength=len(classes)) for each in (of_truths[is_right], of_guesses, of_truths)
    )
    totals = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[name]
    ratios = np.divide(hits, totals, out=np.zeros(len(classes)), where=totals > 0)
    if not average:
        return ratios[classes == 1].sum()
    return np.average(ratios, weights=actual if average == "weighted" else None)


def _same_labels(ours: Table, theirs: Table) -> bool:
    return bool((ours[:, 0] == theirs[:, 0]).all())


def _roc_area(table: Table) -> Any:
    """A row has the label, and the rank of the score."""
    negatives, positives = (np.sort(table[table[:, 0] == label, 1]) for label in (0, 1))
    # The share of pairs that are in the right order. A tie counts as half.
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return (below + not_above).sum() / np.float64(2 * negatives.size * positives.size)


def _mean_iou(table: Table) -> Any:
    """A row has the pixels of the intersection and of the union, for one class after another."""
    intersections, unions = table.sum(axis=0).reshape(-1, 2).T
    return (intersections[unions > 0] / unions[unions > 0]).sum() / (unions > 0).sum()


def _same_classes(ours: Table, theirs: Table) -> bool:
    """False if the columns stand for other classes, as an intersection beyond the other's union shows."""
    return bool((ours[:, 1::2] >= theirs[:, ::2]).all() and (theirs[:, 1::2] >= ours[:, ::2]).all())


FORMULAS = {
    **dict.fromkeys((RIGHT, "squad_f1"), Formula(np.mean, 1)),
    **dict.fromkeys(("mae", "wer", "cer"), Formula(_quotient, 2)),
    "rmse": Formula(lambda table: np.sqrt(_quotient(table)), 2),
    "perplexity": Formula(lambda table: np.exp(_quotient(table)), 2),
    **{name: Formula(partial(_class_score, name), 2, _same_labels) for name in CLASS_SCORES},
    # A rank means nothing beside those of another pass.
    "auc": Formula(_roc_area, 2, lambda ours, theirs: False),
    "miou": Formula(_mean_iou, 2, _same_classes, repeats=True),
    **{name: Formula(partial(_similarity, name), 3, repeats=True) for name in ("cosine", "sqnr_db")},
    **dict.fromkeys(("top1_agreement", "equal_share"), Formula(_lowest_quotient, 2, repeats=True)),
    **dict.fromkeys(("box_f1", "box_precision", "box_recall", "box_iou"), Formula(_quotient_or_0, 2)),
}
