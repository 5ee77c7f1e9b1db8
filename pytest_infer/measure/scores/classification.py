"""Precision, recall, F1 and the area under the ROC curve."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.predictions import as_numbers, as_scores, is_class, plain, shown
from pytest_infer.storage.text import composed

_RATIOS = ("precision", "recall", "f1")
_AVERAGES = ("macro", "micro", "weighted")


def ratio(name: str, hits: int, predicted: int, actual: int) -> float:
    """Precision, recall or F1. Where there is nothing to divide by, it is 0."""
    total = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[name]
    return hits / total if total else 0.0


class ClassCounts(Tally):
    offers = (*_RATIOS, *(f"{name}_{average}" for name in _RATIOS for average in _AVERAGES))
    takes_classes = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._binary = next((name for name in names if name in _RATIOS), None)
        self._hits: Counter[int | str] = Counter()
        self._predicted: Counter[int | str] = Counter()
        self._actual: Counter[int | str] = Counter()

    def add(self, prediction: Any, label: Any) -> None:
        scores = as_scores(prediction) if is_class(label) else None
        guess, truth = plain(prediction if scores is None else scores.argmax()), plain(label)
        if is_class(guess) and is_class(truth):
            guess, truth = int(guess), int(truth)
        elif isinstance(guess, str) and isinstance(truth, str):
            guess, truth = composed(guess), composed(truth)
        else:
            raise InputError(
                f"The prediction is {shown(guess)} and the label is {shown(truth)}. Give each sample one "
                "class as its label, and turn its output into a class with postprocess=."
            )
        if self._binary and (others := [each for each in (truth, guess) if each not in (0, 1)]):
            averaged = ", ".join(f"{self._binary}_{average}" for average in _AVERAGES)
            raise InputError(
                f"{self._binary} alone is for the classes 0 and 1, and here is {shown(others[0])}. "
                f"Say how to average over the classes: {averaged}."
                + (" For answers to questions, use squad_f1." if isinstance(truth, str) else "")
            )
        self._hits[truth] += guess == truth
        self._predicted[guess] += 1
        self._actual[truth] += 1

    def finish(self, scores: Scores) -> None:
        scores.values.update({name: self._value(*name.split("_")) for name in self.names})

    def _value(self, name: str, average: str | None = None) -> float:
        def of(kind: int | str) -> float:
            return ratio(name, self._hits[kind], self._predicted[kind], self._actual[kind])

        if average is None:
            return of(1)
        if average == "micro":
            return self._hits.total() / self._actual.total()
        if average == "weighted":
            return sum(of(kind) * count for kind, count in self._actual.items()) / self._actual.total()
        classes = self._actual | self._predicted
        return sum(map(of, classes)) / len(classes)


class RocArea(Tally):
    offers = ("auc",)
    takes_classes = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._by_class = (array("d"), array("d"))

    def add(self, prediction: Any, label: Any) -> None:
        cure = "Return the score of class 1 from postprocess=."
        if not is_class(label) or plain(label) not in (0, 1):
            raise InputError(f"The label is {shown(label)}. Label each sample 0 or 1.")
        values = as_numbers(prediction, "The prediction", cure).astype(np.float64).ravel()
        if values.size not in (1, 2):
            raise InputError(f"The prediction has {values.size} scores, and auc is for two classes. {cure}")
        # The difference ranks samples as class 1's probability does, from logits or from probabilities.
        self._by_class[int(plain(label))].append(values[1] - values[0] if values.size == 2 else values[0])

    def finish(self, scores: Scores) -> None:
        negatives, positives = (np.sort(np.array(each)) for each in self._by_class)
        if not (negatives.size and positives.size):
            raise InputError(
                f"auc needs samples of both classes, and every label is {int(positives.size > 0)}. "
                "Add some of the other class, or score a larger subset."
            )
        # The share of pairs that are in the right order. A tie counts as half.
        below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
        scores.values["auc"] = int((below + not_above).sum()) / (2 * negatives.size * positives.size)
