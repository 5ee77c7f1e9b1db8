"""Adds `worst_class` and the `worst_slice_` scores to a pass's scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores
from pytest_infer.measure.scores.formulas import CLASSES
from pytest_infer.measure.scores.groups import groups_of, values_of
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.results.measurement import RIGHT
from pytest_infer.results.metrics import WORST_CLASS, WORST_SLICE
from pytest_infer.wording import counted

# Where several scores could be taken by class, the first of these is.
_PREFERRED = ("top1", "map", "miou", "map50")


def add_worst_class(scores: Scores) -> None:
    """The lowest recall of a classifier, AP of a detector, or IoU of a segmenter."""
    names = [*(name for name in _PREFERRED if name in scores.per_sample), *scores.values]
    by_class = [name for name in names if name in scores.per_sample and scores.per_sample[name].is_by_class]
    if scores.answers and scores.answers.formula == CLASSES:
        name, (labels, answers) = names[0], scores.answers.table.T
        rows = replace(SampleValues.of(RIGHT, labels == answers), answers=scores.answers)
    elif by_class:
        name, rows = by_class[0], scores.per_sample[by_class[0]]
    else:
        return
    if WORST_CLASS not in scores.values and (values := values_of(groups_of(rows, None), rows)):
        scores.values[WORST_CLASS], scores.better[WORST_CLASS] = min(values), "higher"
        scores.per_sample[WORST_CLASS], scores.worst_of[WORST_CLASS] = rows, name


def add_worst_slices(scores: Scores, directions: Mapping[str, str]) -> None:
    """The worst value of each score over the slices in which it is defined. `directions` are by score."""
    if scores.slices is None:
        return
    slices = groups_of(scores.slices, scores.slices)
    for name in [
        name for name in scores.values if name not in scores.worst_of and directions[name] != "neither"
    ]:
        if name in scores.own.by_name:
            found = (scores.own.value_on(name, group.positions) for group in slices)
            values = [value for value in found if value is not None]
        else:
            values = values_of(slices, scores.per_sample[name])
        if not values:
            raise InputError(
                f"{name} cannot be computed on any slice alone, such as {slices[0].title}. Give by= larger "
                "slices, or score it in an accuracy() of its own."
            )
        if lacking := len(slices) - len(values):
            scores.notes.append(
                f"{WORST_SLICE}{name} leaves out {counted(lacking, 'slice')} on which {name} has no value"
            )
        if (worst := WORST_SLICE + name) in scores.values:
            raise InputError(f"Two metrics are named {worst!r}. Give your own another name.")
        scores.values[worst] = max(values) if directions[name] == "lower" else min(values)
        scores.better[worst], scores.worst_of[worst] = directions[name], name
