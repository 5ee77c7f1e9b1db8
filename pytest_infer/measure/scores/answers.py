"""Keeps each sample's label and the model's answer, for the scores by class and for a failure to show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_infer.measure.scores.formulas import CLASSES
from pytest_infer.measure.scores.per_sample import ANSWERS, Name, SampleValues
from pytest_infer.measure.scores.predictions import as_scores, is_class, plain
from pytest_infer.storage.text import composed

Brief = str | int | float | None
"""A class, a number or the start of a text. None stands for anything larger, such as a mask."""
_MAX_CLASS = 2**31
_MAX_CHARACTERS = 200


class AnswerLog:
    """The labels and the answers of one pass."""

    def __init__(self) -> None:
        self.labels: list[Brief] = []
        self.answers: list[Brief] = []

    def add(self, prediction: Any, label: Any, *, as_class: bool) -> None:
        """With `as_class`, scores for each class answer with the best. Otherwise two answer with the last."""
        scores = as_scores(prediction) if is_class(label) else None
        if scores is not None:
            prediction = scores.argmax() if as_class else scores.flat[1] if scores.size == 2 else None
        self.labels.append(_brief(label))
        self.answers.append(_brief(prediction))

    def classes(self) -> SampleValues | None:
        """The table of each sample's class and the predicted one, if the labels are classes."""
        kinds = {type(each) for each in (*self.labels, *self.answers)}
        if kinds != {int} and not (kinds == {str} and _repeat(self.labels)):
            return None
        return class_table(self.labels, self.answers)

    def numbers(self) -> SampleValues | None:
        are_numbers = all(isinstance(each, int | float) and math.isfinite(each) for each in self.answers)
        return SampleValues.of(ANSWERS, self.answers) if are_numbers else None  # type: ignore[arg-type]

    def texts(self) -> SampleValues | None:
        if not all(isinstance(each, str) for each in self.answers):
            return None
        numbers = {str(text): at for at, text in enumerate(dict.fromkeys(self.answers))}
        return SampleValues.of(ANSWERS, [numbers[str(each)] for each in self.answers], names=list(numbers))


def class_table(truths: Sequence[Any], guesses: Sequence[Any]) -> SampleValues:
    """Each sample's class and the predicted one. Texts that are no class's name are only numbered."""
    labelled = set(truths)
    classes = [*sorted(labelled, key=str), *sorted(set(guesses) - labelled, key=str)]
    if all(isinstance(each, int) and abs(each) < _MAX_CLASS for each in classes):
        return SampleValues.of(CLASSES, truths, guesses)
    numbers = {each: at for at, each in enumerate(classes)}
    names: list[Name] = []
    if _repeat(truths):
        # An answer that no label has may be free text, so it is named after its number.
        names = [each if each in labelled else f"other answer {at}" for at, each in enumerate(classes)]
    return SampleValues.of(
        CLASSES, *([numbers[each] for each in side] for side in (truths, guesses)), names=names
    )


def _repeat(labels: Sequence[Any]) -> bool:
    """True if most samples share their label with another, as classes do and the texts of OCR do not."""
    return 2 * sum(count for count in Counter(labels).values() if count > 1) > len(labels)


def _brief(value: Any) -> Brief:
    value = plain(value) if getattr(value, "size", 1) == 1 else None
    if isinstance(value, str):
        return composed(value[:_MAX_CHARACTERS])
    if is_class(value):
        return int(value)
    return value if isinstance(value, float) else None
