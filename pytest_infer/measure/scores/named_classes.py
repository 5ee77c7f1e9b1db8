"""Matches a dataset's labels to the classes of a model that names them, as a classifier of the hub does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_infer.datasets.sources.numerals import text_of
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores
from pytest_infer.measure.scores.formulas import CLASSES
from pytest_infer.measure.scores.predictions import plain
from pytest_infer.storage.text import fold
from pytest_infer.wording import listed

_UNNAMED = re.compile(r"LABEL_\d+")
_WORDNET_ID = re.compile(r"n\d{8}\b.*")
_SHOWN = 5


def label_columns(classes: Sequence[str], label_names: Mapping[int, str]) -> Callable[[Any], Any]:
    """The function from a label to its column of the output. `label_names` are the dataset's own."""
    columns = _columns_by_name(classes)
    by_number = _renumbering(classes, columns, label_names)
    are_numbers = all(name.isdecimal() for name in classes)

    def column_of(label: Any) -> Any:
        value = plain(label)
        if isinstance(value, int) and not are_numbers:
            return by_number.get(value, value)
        if not isinstance(value, str | int):
            return label
        # Stars from 1 to 5 are the classes "1" to "5", and not their columns.
        name = _key(value if isinstance(value, str) else text_of(value))
        if name not in columns:
            raise InputError(
                f"The label {value!r:.60} is not one of the model's classes, which are {_some(classes)}. "
                f"Spell the labels as the model does, or turn each output into a label with postprocess=."
            )
        return columns[name]

    return column_of


def with_class_names(scores: Scores, classes: Sequence[str]) -> Scores:
    """Has failures call each class by its name, where the model gives each its own."""
    answers = scores.answers
    if not _are_names(classes) or answers is None or answers.formula != CLASSES or answers.names:
        return scores
    if not ((answers.table >= 0) & (answers.table < len(classes))).all():
        return scores
    uses = Counter(classes)
    names = tuple(name if uses[name] == 1 else f"{name} ({at})" for at, name in enumerate(classes))
    scores.answers = replace(answers, names=names)
    for name, rows in scores.per_sample.items():
        if rows.answers is answers:
            scores.per_sample[name] = replace(rows, answers=scores.answers)
    return scores


def _renumbering(
    classes: Sequence[str], columns: Mapping[str, int], label_names: Mapping[int, str]
) -> dict[int, int]:
    """The column of each numbered label. It is empty where the numbers are the columns already."""
    found = {number: columns[_key(name)] for number, name in label_names.items() if _key(name) in columns}
    if len(found) == len(label_names):
        return found
    if len(label_names) == len(classes):
        names = [label_names[number] for number in sorted(label_names)]
        # "neg" may stand for "negative", and "cats" for "cat".
        pairs = zip(map(_key, names), map(_key, classes), strict=True)
        fits = [one.startswith(other) or other.startswith(one) for one, other in pairs]
        has_one_order = 2 * sum(fits) > len(fits) and all(a == b for a, b in found.items())
        if has_one_order or not _are_names(classes) or all(map(_WORDNET_ID.fullmatch, names)):
            return {}
    unknown = [name for number, name in label_names.items() if number not in found]
    raise InputError(
        f"The dataset has the classes {_some(unknown)}, and the model {_some(classes)}, so nothing says "
        f"which is which. Rename them as the model does, or give from_images the model's order with classes=."
    )


def _columns_by_name(classes: Sequence[str]) -> dict[str, int]:
    """A class such as "tench, Tinca tinca" has several names. One that two classes share names neither."""
    columns: dict[str, int] = {}
    synonyms = {(_key(part), at) for at, name in enumerate(classes) for part in name.split(",")}
    for pairs in (synonyms, {(_key(name), at) for at, name in enumerate(classes)}):
        uses = Counter(key for key, _ in pairs)
        columns |= {key: at for key, at in pairs if uses[key] == 1}
    return columns


def _are_names(classes: Sequence[str]) -> bool:
    return not all(map(_UNNAMED.fullmatch, classes))


def _key(name: str) -> str:
    return fold(name.replace("_", " "))


def _some(names: Sequence[str]) -> str:
    return listed([repr(name) for name in names], _SHOWN)
