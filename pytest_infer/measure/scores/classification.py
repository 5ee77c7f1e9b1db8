"""Precision, recall, F1 and the area under the ROC curve."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.answers import class_table
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.formulas import AVERAGES, CLASS_SCORES, RATIOS, doubled_ranks
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers, as_scores, is_class, plain, shown
from pytest_infer.storage.text import composed


class ClassCounts(Tally):
    offers = CLASS_SCORES
    takes_classes = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._binary = next((name for name in names if name in RATIOS), None)
        self._truths: list[int | str] = []
        self._guesses: list[int | str] = []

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
            averaged = ", ".join(f"{self._binary}_{average}" for average in AVERAGES)
            raise InputError(
                f"{self._binary} alone is for the classes 0 and 1, and here is {shown(others[0])}. "
                f"Say how to average over the classes: {averaged}."
                + (" For answers to questions, use squad_f1." if isinstance(truth, str) else "")
            )
        self._truths.append(truth)
        self._guesses.append(guess)

    def finish(self, scores: Scores) -> None:
        table = class_table(self._truths, self._guesses)
        for name in self.names:
            scores.add(name, replace(table, formula=name))


class RocArea(Tally):
    offers = ("auc",)
    takes_classes = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._labels, self._scores = array("b"), array("d")

    def add(self, prediction: Any, label: Any) -> None:
        cure = "Return the score of class 1 from postprocess=."
        if not is_class(label) or plain(label) not in (0, 1):
            raise InputError(f"The label is {shown(label)}. Label each sample 0 or 1.")
        values = as_numbers(prediction, "The prediction", cure).astype(np.float64).ravel()
        if values.size not in (1, 2):
            raise InputError(f"The prediction has {values.size} scores, and auc is for two classes. {cure}")
        # The difference ranks samples as class 1's probability does, from logits or from probabilities.
        self._scores.append(values[1] - values[0] if values.size == 2 else values[0])
        self._labels.append(int(plain(label)))

    def finish(self, scores: Scores) -> None:
        if len(set(self._labels)) < 2:
            raise InputError(
                f"auc needs samples of both classes, and every label is {self._labels[0]}. "
                "Add some of the other class, or score a larger subset."
            )
        ranks = doubled_ranks(np.array(self._scores))
        scores.add("auc", SampleValues.of("auc", self._labels, ranks))
