"""COCO's average precision and recall, from a table of the boxes that pycocotools has matched.

An image has a row for each class of its labels, with their count and a rank of -1, and a row for each
predicted box. That says at which IoU thresholds the box was a hit, and at which it was ignored, as bits.
Its rank is the number of its class's hits that have a higher score, which is all that precision depends on.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pytest_infer.measure.scores.formula import (
    CLASS,
    LABELLED,
    SAMPLE,
    Formula,
    Table,
    Terms,
    never,
    numbered,
)

RANK, HITS, IGNORED = 3, 4, 5
_COLUMNS = 6
_ALL_THRESHOLDS = tuple(range(10))
_RECALLS = np.linspace(0, 1, 101)


def ranked(table: Table) -> Table:
    """Gives each box its rank, where that column has any numbers that put a class's boxes in order."""
    boxes = np.flatnonzero(table[:, RANK] >= 0)
    boxes = boxes[np.lexsort((table[boxes, HITS] > 0, table[boxes, RANK], table[boxes, CLASS]))]
    classes, is_hit = table[boxes, CLASS], table[boxes, HITS] > 0
    hits_before = np.append(0, is_hit.cumsum())
    first, end = classes.searchsorted(classes), classes.searchsorted(classes, "right")
    table = table.copy()
    table[boxes, RANK] = hits_before[:-1] - hits_before[first]
    # A box below the last hit of its class changes no figure, and most boxes are such.
    return np.delete(table, boxes[hits_before[:-1] == hits_before[end]], axis=0)


def _bits(column: Table, thresholds: tuple[int, ...]) -> Any:
    return (column.astype(np.intp)[:, None] >> np.array(thresholds)) & 1


def _terms(thresholds: tuple[int, ...], of_recall: bool, table: Table) -> Terms:
    """The sums are each class's labels, and the hits and the false boxes at each class's each rank."""
    classes, codes = numbered(table[:, CLASS])
    labels, boxes = np.flatnonzero(table[:, RANK] < 0), np.flatnonzero(table[:, RANK] >= 0)
    span = int(table[:, RANK].max(initial=0)) + 1
    keys, steps = numbered(codes[boxes] * span + table[boxes, RANK].astype(np.intp))
    class_of_step, layers = keys // span, len(thresholds)
    first_steps = class_of_step.searchsorted(class_of_step)

    # Every box is counted once as false, and is taken off again at each threshold where it is not.
    special = np.flatnonzero(table[boxes, HITS] + table[boxes, IGNORED])
    hits, ignored = (_bits(table[boxes[special], each], thresholds) for each in (HITS, IGNORED))
    at, layer = np.nonzero(hits | ignored)
    layer_cells = (1 + layer + layers * ignored[at, layer]) * len(keys) + steps[special[at]]

    def running(counts: Table) -> Any:
        totals = counts.cumsum(axis=1)
        return totals - (totals - counts)[:, first_steps]

    def score(sums: Table) -> Any:
        wanted, by_step = sums[: len(classes)], sums[len(classes) :].reshape(1 + 2 * layers, len(keys))
        wanted_by_step, found = wanted[class_of_step], by_step[1 : 1 + layers]
        weights = (wanted_by_step > 0) / np.float64(layers * (wanted > 0).sum())
        if not wanted.any():
            return np.nan
        if of_recall:
            return (found * weights / wanted_by_step.clip(min=1)).sum()
        found_so_far = running(found)
        precisions = found_so_far / running(by_step[0] - by_step[1 + layers :]).clip(min=1)
        # Each precision becomes the best that its class has from there on. The offset keeps classes apart.
        offsets = 2 * class_of_step
        precisions = np.maximum.accumulate((precisions - offsets)[:, ::-1], axis=1)[:, ::-1] + offsets
        reached = _RECALLS.searchsorted(found_so_far / wanted_by_step.clip(min=1), "right")
        before = np.where(first_steps == np.arange(len(keys)), 0, np.roll(reached, 1, axis=1))
        return (precisions * (reached - before) * weights).sum() / len(_RECALLS)

    return Terms(
        np.concatenate([labels, boxes, boxes[special[at]]]),
        np.concatenate([codes[labels], len(classes) + steps, len(classes) + layer_cells]),
        np.append(table[labels, LABELLED], np.ones(len(boxes) + len(at))),
        len(classes) + (1 + 2 * layers) * len(keys),
        score,
    )


def _changes(thresholds: tuple[int, ...], of_recall: bool, ours: Table, theirs: Table, count: int) -> Table:
    """An image gains by its hits, and loses by each false box for the hits that are ranked below that.

    Hits that only one side has do not count among those, so that losing hits never reads as a gain.
    """
    classes, codes = numbered(np.append(ours[:, CLASS], theirs[:, CLASS]))
    sides = ((ours, codes[: len(ours)]), (theirs, codes[len(ours) :]))
    wanted = np.bincount(sides[0][1], ours[:, LABELLED], len(classes)).clip(min=1)
    fewest = np.minimum(*(np.bincount(own, side[:, HITS] > 0, len(classes)) for side, own in sides))
    merits = []
    for side, own in sides:
        hits, ignored = (_bits(side[:, each], thresholds).mean(axis=1) for each in (HITS, IGNORED))
        below = (fewest[own] - side[:, RANK]).clip(min=0) * (side[:, RANK] >= 0) / wanted[own]
        merit = hits if of_recall else hits - (1 - hits - ignored) * below
        merits.append(np.bincount(side[:, SAMPLE].astype(np.intp), merit / wanted[own], count))
    return np.subtract(merits[0], merits[1], dtype=np.float64)


def summary(table: Table) -> str:
    """One image's boxes in words."""
    boxes = table[table[:, RANK] >= 0]
    hits, ignored = (_bits(boxes[:, each], _ALL_THRESHOLDS) for each in (HITS, IGNORED))
    false = int((hits[:, 0] + ignored[:, 0] == 0).sum())
    return f"{hits[:, 0].sum()} found ({hits[:, 5].sum()} at IoU 0.75) and {false} false"


def _formula(thresholds: tuple[int, ...], *, of_recall: bool = False) -> Formula:
    return Formula(
        terms=partial(_terms, thresholds, of_recall),
        columns=_COLUMNS,
        changes=partial(_changes, thresholds, of_recall),
        mixes=never,
        ranked=ranked,
        by_class=True,
        class_columns=(CLASS,),
    )


FORMULAS = {
    "map": _formula(_ALL_THRESHOLDS),
    "map50": _formula((0,)),
    "map75": _formula((5,)),
    "mar": _formula(_ALL_THRESHOLDS, of_recall=True),
}
