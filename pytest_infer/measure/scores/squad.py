"""Exact match and word F1 of answers to questions, by the rules of SQuAD 2.0."""

from __future__ import annotations

import numbers
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_infer.datasets.sources.numerals import text_of
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain, shown
from pytest_infer.results.measurement import RIGHT
from pytest_infer.storage.text import composed

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


class Answers(Tally):
    offers = ("exact_match", "squad_f1")

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._exact: list[bool] = []
        self._f1s: list[float] = []

    def add(self, prediction: Any, label: Any) -> None:
        if not isinstance(text := plain(prediction), str):
            raise InputError(
                f"The prediction is {shown(prediction)}. Return the answer's text from postprocess=, "
                'or "" for no answer.'
            )
        guess = _words(text)
        truths = [words for answer in _answers(label) if (words := _words(answer))] or [[]]
        self._exact.append(guess in truths)
        self._f1s.append(max(_f1(guess, truth) for truth in truths))

    def finish(self, scores: Scores) -> None:
        rows = {
            "exact_match": SampleValues.of(RIGHT, self._exact),
            "squad_f1": SampleValues.of("mean", self._f1s),
        }
        for name in self.names:
            scores.add(name, rows[name])


def _answers(label: Any) -> list[str]:
    label = label.tolist() if isinstance(label, np.ndarray) else label
    # A table's reader turns an answer such as 1066 into a number.
    if isinstance(label, str | numbers.Real):
        return [text_of(label)]
    if isinstance(label, Mapping) and "text" in label:
        return _answers(label["text"])
    if isinstance(label, list | tuple):
        return [answer for each in label for answer in _answers(each)]
    raise InputError(f"The label holds {shown(label)}. Give the answer's text, or a list of right answers.")


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", composed(text).lower().translate(_NO_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    if guess == truth:
        return 1.0
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth))
