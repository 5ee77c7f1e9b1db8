"""Mean intersection over union, from counts of pixels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.predictions import as_numbers

_VOID = 255
_LABEL_CURE = "Give each sample a mask of class numbers as its label."
_CURE = "Return a mask of class numbers, of the label's size, from postprocess=."


class MeanIou(Tally):
    offers = ("miou",)

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._pixels: Counter[tuple[int, int]] = Counter()
        """By true class and predicted class."""

    def add(self, prediction: Any, label: Any) -> None:
        truth = _whole(as_numbers(label, "The label", _LABEL_CURE).squeeze(), "The label", _LABEL_CURE)
        guess = _mask(as_numbers(prediction, "The prediction", _CURE).squeeze(), truth.shape)
        if not truth.size:
            return
        lowest = int(guess.min())
        span = int(guess.max()) - lowest + 1
        codes, counts = np.unique(truth * span + (guess - lowest), return_counts=True)
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            self._pixels[code // span, code % span + lowest] += count

    def finish(self, scores: Scores) -> None:
        labelled = {truth for truth, _ in self._pixels if truth >= 0}
        if labelled == {0, _VOID}:
            raise InputError(
                f"The masks hold only 0 and {_VOID}, and miou leaves out pixels labelled {_VOID}. "
                "Label the foreground 1."
            )
        if max(labelled, default=0) <= _VOID:
            labelled.discard(_VOID)
        if not labelled:
            raise InputError(f"miou has no pixel to score: every label is {_VOID} or negative. {_LABEL_CURE}")
        unions: Counter[int] = Counter()
        for (truth, guess), count in self._pixels.items():
            if truth in labelled:
                unions.update(dict.fromkeys((truth, guess), count))
        ious = [self._pixels[kind, kind] / union for kind, union in unions.items() if kind in labelled]
        # A class that was predicted, and that no label has, counts as 0.
        scores.values["miou"] = sum(ious) / len(unions)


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
