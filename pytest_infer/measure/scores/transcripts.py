"""The word and character error rates of transcripts."""

from __future__ import annotations

import numbers
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain, shown


def normalised(text: str) -> str:
    """Lower case and composed accents, with one space for each run of punctuation and spaces."""
    characters = unicodedata.normalize("NFC", text).lower()
    spaced = (" " if unicodedata.category(each).startswith("P") else each for each in characters)
    return " ".join("".join(spaced).split())


class ErrorRates(Tally):
    offers = ("wer", "cer")

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        distances = import_optional(
            "rapidfuzz.distance",
            "rapidfuzz",
            extra="speech",
            needed_by=f"The metric {names[0]}",
            error=InputError,
        )
        self._distance = distances.Levenshtein.distance
        self._edits, self._lengths = ({name: array("q") for name in names} for _ in range(2))

    def add(self, prediction: Any, label: Any) -> None:
        guess, truth = plain(prediction), plain(label)
        guess = guess.decode(errors="replace") if isinstance(guess, bytes) else guess
        if not isinstance(guess, str):
            raise InputError(f"The prediction is {shown(guess)}. Return its text from postprocess=.")
        # A table's reader turns a transcript such as 1066 into a number.
        if not isinstance(truth, str | numbers.Real):
            raise InputError(f"The label is {shown(truth)}. Give the transcript as text.")
        sides = normalised(str(truth)), normalised(guess)
        for name in self._edits:
            wanted, given = (side.split() if name == "wer" else side for side in sides)
            self._edits[name].append(self._distance(wanted, given))
            self._lengths[name].append(len(wanted))

    def finish(self, scores: Scores) -> None:
        if not all(map(any, self._lengths.values())):
            raise InputError(
                f"{self.names[0]} has nothing to score: every transcript is empty. Add their text."
            )
        for name, edits in self._edits.items():
            scores.add(name, SampleValues.of(name, edits, self._lengths[name]))
