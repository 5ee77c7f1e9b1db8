"""Makes sure that predictions and labels number their classes alike, so that no score is a silent zero."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_infer.datasets.sources.numerals import text_of
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.numbering import Confusion, require_same_numbering
from pytest_infer.measure.scores.predictions import as_scores, is_class, plain, shown
from pytest_infer.storage.text import composed
from pytest_infer.wording import listed

_VERY_LOW_SCORE = 0.3
# A few labels outside the classes, such as -1 for "unknown", are wrong answers and no other numbering.
_MAX_STRAY_SHARE = 0.1
_NAMED = 5


class UnknownClass(InputError):
    """A label is none of the keys of the model's map from classes to scores."""


def class_of(label: Any, prediction: Any, *, postprocessed: bool) -> Any:
    """The class of a one-hot label, unless the prediction is a row of the label's own kind."""
    if not isinstance(label, np.ndarray | list | tuple) or np.size(np.asarray(label, object)) < 2:
        return label
    is_one_value = np.isscalar(prediction) or (
        isinstance(prediction, np.ndarray)
        and (not prediction.ndim or (prediction.size == 1 and not postprocessed))
    )
    row, scores = np.asarray(label, object).squeeze(), as_scores(prediction)
    is_one_hot = (
        row.ndim == 1 and all(np.isscalar(each) for each in row) and (row == 1).sum() == 1 == (row != 0).sum()
    )
    if is_one_value and not is_one_hot and not isinstance(prediction, str):
        raise InputError(
            f"The prediction is one value, {shown(prediction)}, and the label is {shown(label)}, which is "
            "not one-hot. Give each sample one class as its label, or return such a row from postprocess=."
        )
    if is_one_hot and scores is not None and scores.size == row.size:
        are_bits = np.isin(scores, (0, 1)).all() and (postprocessed or scores.dtype.kind != "f")
        is_one_value = not are_bits and (scores.dtype.kind == "f" or scores.dtype.itemsize == 1)
    return int(np.argmax(row == 1)) if is_one_hot and is_one_value else label


def column_of(label: Any, classes: Sequence[Any]) -> int:
    """Where a label's score is, in an output whose columns are these classes."""
    wanted = composed(value) if isinstance(value := plain(label), str) else value
    for column, each in enumerate(classes):
        # A table's label "10" is read as a number, though the model may have it as text.
        if np.isscalar(wanted) and (wanted == each or composed(str(each)) in (str(wanted), text_of(wanted))):
            return column
    raise UnknownClass(
        f"The label {shown(label)} is none of the model's classes, which are {_some(classes)}. "
        "Spell the labels as the model does."
    )


class ClassAudit:
    """Watches each sample's class and label, and refuses a score that only their numbering has made low."""

    def __init__(self) -> None:
        self._labels: Counter[Any] = Counter()
        self._guesses: Counter[Any] = Counter()
        self._confusion: Confusion = Counter()
        self._right = self._first_is_right = self._classes = 0
        self._could_be_rankings = True

    def add(self, prediction: Any, label: Any) -> None:
        truth, guess = plain(label), plain(prediction)
        if is_class(truth) and (scores := as_scores(prediction)) is not None:
            values = scores.ravel()
            self._classes, guess = values.size, int(values.argmax())
            self._first_is_right += bool(values[0] == truth)
            self._could_be_rankings = self._could_be_rankings and _is_ranking(values)
        if all(is_class(each) or isinstance(each, str) for each in (truth, guess)):
            truth, guess = (composed(each) if isinstance(each, str) else int(each) for each in (truth, guess))
            self._labels[truth] += 1
            self._guesses[guess] += 1
            self._right += truth == guess
            self._confusion[truth, guess] += 1

    def require_alike(self) -> None:
        if not (count := self._labels.total()):
            return
        labels, guesses = self._labels.keys(), self._guesses.keys()
        if self._classes and self._could_be_rankings and self._first_is_right > max(self._right, count / 2):
            raise InputError(
                "The output holds class numbers, best first, and not a score for each class. Take the first "
                "with postprocess=, or name the output of scores with output=."
            )
        is_low = self._right < _VERY_LOW_SCORE * count
        if self._classes:
            outside = sum(n for label, n in self._labels.items() if label not in range(self._classes))
            renumbered = len(labels) <= self._classes and outside > _MAX_STRAY_SHARE * count
            unlike = outside and (is_low or renumbered or outside > count / 2)
            known = f"scores {self._classes} classes, numbered from 0"
        else:
            repeats = count >= 2 * max(len(labels), len(guesses)) and min(len(labels), len(guesses)) > 1
            shifted = any({x + step for x in labels if isinstance(x, int)} == guesses for step in (1, -1))
            unlike = repeats and (labels.isdisjoint(guesses) or (shifted and is_low))
            known = f"predicts {_some(list(guesses))}"
        if unlike:
            raise InputError(
                f"The labels are {_some(list(labels))}, and the model {known}, so a score would mean "
                "nothing. Shift the labels with the dataset's label_offset=, or turn each output into a "
                "label with postprocess=."
            )
        require_same_numbering(self._confusion)


def _is_ranking(values: Any) -> bool:
    """Quantised scores are whole numbers too, and they take one or two bytes."""
    is_whole = (
        values.dtype.itemsize > 2
        and values.min() >= 0
        and 1 < values.max() < np.inf
        and not (values % 1).any()
    )
    return bool(is_whole and len(set(values.tolist())) == values.size)


def _some(classes: Sequence[Any]) -> str:
    return listed(
        [repr(each) for each in sorted(classes, key=lambda each: (isinstance(each, str), each))], _NAMED
    )
