"""The mean absolute error and the root mean square error."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers


class Residuals(Tally):
    offers = ("mae", "rmse")

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._errors, self._counts = {"mae": array("d"), "rmse": array("d")}, array("q")

    def add(self, prediction: Any, label: Any) -> None:
        cure = "Return numbers in the label's shape from postprocess=."
        truth = as_numbers(label, "The label", "Give each sample a number or an array as its label.")
        guess = as_numbers(prediction, "The prediction", cure)
        if guess.squeeze().shape != truth.squeeze().shape:
            raise InputError(
                f"The prediction has shape {list(guess.shape)} and the label {list(truth.shape)}. {cure}"
            )
        error = np.abs(guess.astype(np.float64).ravel() - truth.ravel())
        self._errors["mae"].append(error.sum())
        self._errors["rmse"].append(np.square(error).sum())
        self._counts.append(error.size)

    def finish(self, scores: Scores) -> None:
        if not any(self._counts):
            raise InputError(f"{self.names[0]} has nothing to score: every label is empty. Give numbers.")
        for name in self.names:
            scores.add(name, SampleValues.of(name, self._errors[name], self._counts))
