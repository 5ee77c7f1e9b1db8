"""The word and character error rates of transcripts."""

from __future__ import annotations

import numbers
import re
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any

from pytest_infer.datasets.sources.numerals import text_of
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain, shown

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters are written with no spaces between words.
_UNSPACED = "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"
_NO_SPACE = re.compile(f"(?<={_UNSPACED}) | (?={_UNSPACED})")
_LONGEST_MEAN_WORD = 8


def _is_unsplit(text: str) -> bool:
    """True for a text that is mostly in such a script, and that nobody has split into words."""
    count, parts = len(re.findall(_UNSPACED, text)), text.split()
    is_mostly = count > 2 and 2 * count > sum(map(str.isalpha, text))
    return is_mostly and (len(parts) == 1 or count > _LONGEST_MEAN_WORD * len(parts))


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
        self._unsplit = 0

    def add(self, prediction: Any, label: Any) -> None:
        guess, truth = plain(prediction), plain(label)
        guess = guess.decode(errors="replace") if isinstance(guess, bytes) else guess
        if not isinstance(guess, str):
            raise InputError(f"The prediction is {shown(guess)}. Return its text from postprocess=.")
        # A table's reader turns a transcript such as 1066 into a number.
        if not isinstance(truth, str | numbers.Real):
            raise InputError(f"The label is {shown(truth)}. Give the transcript as text.")
        sides = normalised(text := text_of(truth)), normalised(guess)
        self._unsplit += _is_unsplit(text)
        for name in self._edits:
            wanted, given = (side.split() if name == "wer" else _NO_SPACE.sub("", side) for side in sides)
            self._edits[name].append(self._distance(wanted, given))
            self._lengths[name].append(len(wanted))

    def finish(self, scores: Scores) -> None:
        if not all(map(any, self._lengths.values())):
            raise InputError(
                f"{self.names[0]} has nothing to score: every transcript is empty. Add their text."
            )
        if "wer" in self._edits and 2 * self._unsplit > len(self._edits["wer"]):
            raise InputError(
                "wer counts the words between spaces, and these transcripts are in a script that has none, "
                "so each sentence would be one word. Use cer, or split both sides into words."
            )
        for name, edits in self._edits.items():
            scores.add(name, SampleValues.of(name, edits, self._lengths[name]))
