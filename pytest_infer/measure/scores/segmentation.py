"""Mean intersection over union, from counts of pixels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.formula import Table, numbered
from pytest_infer.measure.scores.numbering import Confusion, require_same_numbering
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers
from pytest_infer.wording import listed

_VOID = 255
_LABEL_CURE = "Give each sample a mask of class numbers as its label."
_CURE = "Return a mask of class numbers, of the label's size, from postprocess=."


class MeanIou(Tally):
    offers = ("miou",)

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._pixels: list[NDArray[np.int64]] = []
        """For each sample, rows of a true class, a predicted class, and how many pixels have those."""
        self._classes = 0
        """How many the model scores, if it gives a score for each."""

    def add(self, prediction: Any, label: Any) -> None:
        truth = _whole(as_numbers(label, "The label", _LABEL_CURE).squeeze(), "The label", _LABEL_CURE)
        values = as_numbers(prediction, "The prediction", _CURE).squeeze()
        guess = _mask(values, truth.shape)
        self._classes = values.size // guess.size if values.size > guess.size else 0
        if not truth.size:
            self._pixels.append(np.empty((0, 3), np.int64))
            return
        lowest = int(guess.min())
        span = int(guess.max()) - lowest + 1
        codes, counts = np.unique(truth * span + (guess - lowest), return_counts=True)
        self._pixels.append(np.column_stack([codes // span, codes % span + lowest, counts]))

    def finish(self, scores: Scores) -> None:
        pixels = np.concatenate(self._pixels)
        labelled = {truth for truth in np.unique(pixels[:, 0]).tolist() if truth >= 0}
        if labelled == {0, _VOID}:
            raise InputError(
                f"The masks hold only 0 and {_VOID}, and miou leaves out pixels labelled {_VOID}. "
                "Label the foreground 1."
            )
        if max(labelled, default=0) <= _VOID:
            labelled.discard(_VOID)
        if not labelled:
            raise InputError(f"miou has no pixel to score: every label is {_VOID} or negative. {_LABEL_CURE}")
        samples = np.repeat(np.arange(len(self._pixels)), list(map(len, self._pixels)))
        counted = np.isin(pixels[:, 0], list(labelled))
        pixels, samples = pixels[counted], samples[counted]
        confusion: Confusion = Counter()
        for truth, guess, count in pixels.tolist():
            confusion[truth, guess] += count
        require_same_numbering(confusion)
        if self._classes and (outside := sorted(each for each in labelled if each >= self._classes)):
            raise InputError(
                f"The masks hold {listed(list(map(str, outside)), 5)}, outside the model's {self._classes} "
                f"classes, which are numbered from 0. Label void pixels {_VOID}, or shift the classes with "
                "the dataset's label_offset=."
            )
        scores.add("miou", SampleValues("miou", _by_class(pixels, samples), len(self._pixels)))


def _by_class(pixels: NDArray[Any], samples: NDArray[Any]) -> Table:
    """A row for each class of each sample. `samples` says whose each row of `pixels` is."""
    classes, codes = numbered(pixels[:, :2])
    keys, rows = numbered(samples[:, None] * len(classes) + codes)
    counts, is_right = pixels[:, 2], codes[:, 0] == codes[:, 1]
    labelled, predicted = (np.bincount(side, counts, len(keys)) for side in rows.T)
    intersections = np.bincount(rows[:, 0], counts * is_right, len(keys))
    # So a class that was predicted, and that no label has, counts as 0.
    unions = labelled + predicted - intersections
    columns = [keys // len(classes), classes[keys % len(classes)], labelled > 0, intersections, unions]
    return np.column_stack(columns).astype(np.float64)


def _mask(prediction: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.int64]:
    if prediction.shape == shape:
        return _whole(prediction, "The prediction", _CURE)
    first, last = prediction.shape[1:] == shape, prediction.shape[:-1] == shape
    if first == last:
        problem = "either end could hold the classes" if first else "no axis of classes explains that"
        raise InputError(
            f"The prediction has shape {list(prediction.shape)} and the label {list(shape)}, and "
            f"{problem}. {_CURE}"
        )
    return np.asarray(prediction.argmax(0 if first else -1), np.int64)


def _whole(mask: NDArray[Any], subject: str, cure: str) -> NDArray[np.int64]:
    if mask.dtype.kind == "f" and (mask % 1).any():
        raise InputError(f"{subject} holds fractions, which are no classes. {cure}")
    return mask.astype(np.int64)
