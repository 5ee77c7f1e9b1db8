"""The mean absolute error and the root mean square error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.predictions import as_numbers


class Residuals(Tally):
    offers = ("mae", "rmse")

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._absolute = self._squared = 0.0
        self._count = 0

    def add(self, prediction: Any, label: Any) -> None:
        cure = "Return numbers in the label's shape from postprocess=."
        truth = as_numbers(label, "The label", "Give each sample a number or an array as its label.")
        guess = as_numbers(prediction, "The prediction", cure)
        if guess.squeeze().shape != truth.squeeze().shape:
            raise InputError(
                f"The prediction has shape {list(guess.shape)} and the label {list(truth.shape)}. {cure}"
            )
        error = np.abs(guess.astype(np.float64).ravel() - truth.ravel())
        self._absolute += float(error.sum())
        self._squared += float(np.square(error).sum())
        self._count += error.size

    def finish(self, scores: Scores) -> None:
        if not self._count:
            raise InputError(f"{self.names[0]} has nothing to score: every label is empty. Give numbers.")
        values = {"mae": self._absolute / self._count, "rmse": math.sqrt(self._squared / self._count)}
        scores.values.update({name: values[name] for name in self.names})
