"""How closely one engine's outputs follow a reference's, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import InputError

# Equal outputs have an infinite ratio, which JSON cannot hold.
_MAX_SQNR_DB = 200.0

BETTER = {
    "cosine": "higher",
    "sqnr_db": "higher",
    "max_abs_diff": "lower",
    "mean_abs_diff": "lower",
    "top1_agreement": "higher",
}


@dataclass
class _Totals:
    dot: float = 0.0
    energy: float = 0.0
    reference_energy: float = 0.0
    error_energy: float = 0.0
    error_sum: float = 0.0
    error_max: float = 0.0
    values: int = 0
    rows: int = 0
    same_rows: int = 0

    def add(self, actual: NDArray[Any], reference: NDArray[Any]) -> None:
        ours, theirs = actual.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        error = np.abs(ours - theirs)
        self.dot += float((ours * theirs).sum())
        self.energy += float(np.square(ours).sum())
        self.reference_energy += float(np.square(theirs).sum())
        self.error_energy += float(np.square(error).sum())
        self.error_sum += float(error.sum())
        self.error_max = max(self.error_max, float(error.max()))
        self.values += error.size
        # The last axis longer than 1 is taken for the classes. Axis 0 is the batch.
        if axes := [axis for axis in range(1, actual.ndim) if actual.shape[axis] > 1]:
            same = actual.argmax(axes[-1]) == reference.argmax(axes[-1])
            self.rows += same.size
            self.same_rows += int(same.sum())

    def metrics(self) -> dict[str, float]:
        norms = math.sqrt(self.energy) * math.sqrt(self.reference_energy)
        ratio = self.reference_energy / self.error_energy if self.error_energy else math.inf
        sqnr_db = 10 * math.log10(ratio) if ratio else -math.inf
        metrics = {
            "cosine": max(-1.0, min(1.0, self.dot / norms)) if norms and self.error_energy else 0.0,
            "sqnr_db": max(-_MAX_SQNR_DB, min(_MAX_SQNR_DB, sqnr_db)),
            "max_abs_diff": self.error_max,
            "mean_abs_diff": self.error_sum / self.values,
        }
        if not self.error_energy:
            metrics["cosine"] = 1.0
        if self.rows:
            metrics["top1_agreement"] = self.same_rows / self.rows
        return metrics


class Agreement:
    def __init__(self) -> None:
        self._totals: defaultdict[str, _Totals] = defaultdict(_Totals)

    def add(self, outputs: Arrays, reference: Arrays) -> None:
        for name, expected in _matched(outputs, reference).items():
            actual = outputs[name]
            if actual.shape != expected.shape:
                raise InputError(
                    f"Output {name!r} has shape {list(actual.shape)}, and the reference's has "
                    f"{list(expected.shape)}. Compare an output whose shape is the same, with output=."
                )
            if actual.size and actual.dtype.kind in "fiub":
                self._totals[name].add(actual, expected)

    def worst(self) -> tuple[dict[str, float], str | None]:
        """Each metric at its worst over the outputs, and the least similar output if there are several."""
        if not self._totals:
            raise InputError("The model gave no numbers to compare. Score it with accuracy() instead.")
        each = {name: totals.metrics() for name, totals in self._totals.items()}
        worst = {}
        for metric, better in BETTER.items():
            if values := [metrics[metric] for metrics in each.values() if metric in metrics]:
                worst[metric] = min(values) if better == "higher" else max(values)
        return worst, min(each, key=lambda name: each[name]["sqnr_db"]) if len(each) > 1 else None


def _matched(outputs: Arrays, reference: Arrays) -> Arrays:
    """The reference's outputs under ours' names. Converters rename outputs, and keep their order."""
    if outputs.keys() <= reference.keys():
        return {name: reference[name] for name in outputs}
    if len(outputs) == len(reference) and outputs.keys().isdisjoint(reference):
        return dict(zip(outputs, reference.values(), strict=True))
    raise InputError(
        f"The model gives {list(outputs)} and the reference gives {list(reference)}. "
        "Choose one that both have, with output=."
    )
