"""How far one side's distribution over classes or tokens is from the reference's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure import logits

_MAX_LOGIT = np.float32(3e38)


@dataclass
class Distributions:
    """The running totals of one output, which has a row of logits or probabilities for each position."""

    rows: int = 0
    same_rows: int = 0
    nats: float = 0.0

    def add(self, actual: NDArray[Any], reference: NDArray[Any]) -> None:
        self.rows += len(actual)
        self.same_rows += int((actual.argmax(-1) == reference.argmax(-1)).sum())
        of_probabilities = bool(len(actual)) and logits.are_probabilities(reference)
        for block in logits.blocks(actual):
            # Both sides have their infinities in the same places, where they must not make a NaN.
            ours, theirs = (
                logits.log_probabilities(
                    np.clip(side[block], -_MAX_LOGIT, _MAX_LOGIT), of_probabilities=of_probabilities
                )
                for side in (actual, reference)
            )
            self.nats += float((np.exp(theirs) * (theirs - ours)).sum())

    def metrics(self) -> dict[str, float]:
        return {
            "top1_agreement": self.same_rows / self.rows,
            "kl_divergence": max(0.0, self.nats / self.rows),
        }
