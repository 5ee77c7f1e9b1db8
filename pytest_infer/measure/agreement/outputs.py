"""How closely one engine's outputs follow a reference's, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.accuracy import Postprocess
from pytest_infer.measure.scores.box_agreement import BoxAgreement
from pytest_infer.measure.scores.class_axis import Shape, class_axis
from pytest_infer.measure.scores.detections import FORMS, Detections, are_detections, read_detections
from pytest_infer.measure.scores.predictions import as_numbers
from pytest_infer.results.metrics import direction_of

# Equal outputs have an infinite ratio, which JSON cannot hold.
MAX_SQNR_DB = 200.0
# Keeps an error of exactly 1000 in its own decade, however the logarithm rounds.
_LOG_ROUNDING = 1e-12

# A baseline compares these. A cosine is blind to a change of scale, which `sqnr_db` sees.
SCORES = dict.fromkeys(
    ("cosine", "sqnr_db", "top1_agreement", "box_f1", "box_precision", "box_recall", "box_iou"), "higher"
)


def sqnr_db(signal_energy: float, noise_energy: float) -> float:
    """The signal-to-noise ratio of two sums of squares."""
    ratio = signal_energy / noise_energy if noise_energy else math.inf
    return max(-MAX_SQNR_DB, min(MAX_SQNR_DB, 10 * math.log10(ratio) if ratio else -math.inf))


@dataclass
class _Totals:
    """The running sums of one output."""

    dot: float = 0.0
    energy: float = 0.0
    reference_energy: float = 0.0
    error_energy: float = 0.0
    error_sum: float = 0.0
    error_max: float = 0.0
    values: int = 0
    rows: int = 0
    same_rows: int = 0
    decades: Counter[int] = field(default_factory=Counter)
    """How many values differ by at most 10 to this power, and by more than a tenth of that."""

    def add(self, actual: NDArray[Any], reference: NDArray[Any], inputs: Sequence[Shape] = ()) -> None:
        ours, theirs = actual.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        error = np.abs(ours - theirs)
        self.dot += float((ours * theirs).sum())
        self.energy += float(np.square(ours).sum())
        self.reference_energy += float(np.square(theirs).sum())
        self.error_energy += float(np.square(error).sum())
        self.error_sum += float(error.sum())
        self.error_max = max(self.error_max, float(error.max()))
        self.values += error.size
        if (unequal := error[(error > 0) & (error < math.inf)]).size:
            powers = np.ceil(np.log10(unequal) - _LOG_ROUNDING).astype(np.intp)
            lowest = int(powers.min())
            self.decades.update(dict(enumerate(np.bincount(powers - lowest).tolist(), lowest)))
        if (axis := class_axis(actual.shape, inputs)) is not None:
            same = actual.argmax(axis) == reference.argmax(axis)
            self.rows += same.size
            self.same_rows += int(same.sum())

    def metrics(self) -> dict[str, float]:
        norms = math.sqrt(self.energy) * math.sqrt(self.reference_energy)
        metrics = {
            "cosine": max(-1.0, min(1.0, self.dot / norms)) if norms and self.error_energy else 0.0,
            "sqnr_db": sqnr_db(self.reference_energy, self.error_energy),
            "max_abs_diff": self.error_max,
            "mean_abs_diff": self.error_sum / self.values,
        }
        if not self.error_energy:
            metrics["cosine"] = 1.0
        if self.rows:
            metrics["top1_agreement"] = self.same_rows / self.rows
        return metrics

    def counts(self) -> dict[str, int]:
        counts = {"0": self.values - self.decades.total()}
        counts |= {f"{10.0**power:g}": self.decades[power] for power in sorted(self.decades)}
        return {end: count for end, count in counts.items() if count}


class Agreement:
    """Takes both sides' outputs batch by batch, and keeps only running totals."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, _Totals] = defaultdict(_Totals)
        self._boxes: BoxAgreement | None = None

    def add(self, outputs: Arrays, reference: Arrays, inputs: Sequence[Shape] = ()) -> None:
        """The shapes of the `inputs` show which outputs are maps of an image."""
        if (matched := _renamed(outputs, reference)) is None:
            raise InputError(
                f"The model gives {list(outputs)} and the reference gives {list(reference)}. "
                "Choose one that both have, with output=."
            )
        for name, expected in matched.items():
            actual = outputs[name]
            if actual.shape != expected.shape:
                raise InputError(
                    f"Output {name!r} has shape {list(actual.shape)}, and the reference's has "
                    f"{list(expected.shape)}. Compare an output whose shape is the same, with output=, "
                    "or a detector's boxes, with postprocess=."
                )
            if actual.size and actual.dtype.kind in "fiub":
                self._totals[name].add(actual, expected, inputs)

    def add_sample(
        self,
        outputs: Arrays,
        reference: Arrays,
        postprocess: Postprocess,
        meta: Mapping[str, Any],
        inputs: Sequence[Shape] = (),
    ) -> None:
        """Compares what `postprocess` makes of one sample's outputs: detections, or numbers."""
        sides = (outputs, _renamed(outputs, reference) or reference)
        try:
            ours, theirs = (_prediction(postprocess(side, dict(meta))) for side in sides)
            if isinstance(ours, Detections) and isinstance(theirs, Detections) and not self._totals:
                self._boxes = self._boxes or BoxAgreement()
                self._boxes.add(ours, theirs, meta["id"])
            elif isinstance(ours, Detections) or isinstance(theirs, Detections) or self._boxes:
                raise InputError(f"postprocess returns detections only at times. {FORMS}")
            elif _shapes(ours) != _shapes(theirs):
                raise InputError(
                    f"The shapes are {_shapes(ours)}, and the reference's are {_shapes(theirs)}. "
                    f"Return the same shapes from postprocess, or detections. {FORMS}"
                )
            else:
                self.add(ours, theirs, inputs)
        except InputError as error:
            raise InputError(f"agreement() cannot compare sample {meta['id']}. {error}") from None

    def differences(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"metrics": totals.metrics(), "counts": totals.counts()}
            for name, totals in self._totals.items()
        }

    def notes(self) -> list[str]:
        return self._boxes.notes() if self._boxes else []

    def worst(self) -> tuple[dict[str, float], str | None]:
        """Each metric at its worst over the outputs, and the least similar output if there are several."""
        if self._boxes:
            return self._boxes.metrics(), None
        if not self._totals:
            raise InputError("The model gave no numbers to compare. Score it with accuracy() instead.")
        each = {name: totals.metrics() for name, totals in self._totals.items()}
        worst = {}
        for metric in dict.fromkeys(metric for metrics in each.values() for metric in metrics):
            values = [metrics[metric] for metrics in each.values() if metric in metrics]
            worst[metric] = min(values) if direction_of(metric) == "higher" else max(values)
        return worst, min(each, key=lambda name: each[name]["sqnr_db"]) if len(each) > 1 else None


def _renamed(outputs: Arrays, reference: Arrays) -> Arrays | None:
    """The reference's outputs under the model's names. Converters rename outputs, and keep their order."""
    if outputs.keys() <= reference.keys():
        return {name: reference[name] for name in outputs}
    if len(outputs) == len(reference) and outputs.keys().isdisjoint(reference):
        return dict(zip(outputs, reference.values(), strict=True))
    return None


def _prediction(value: Any) -> Detections | Arrays:
    """Arrays get a batch axis. They are copies, since user code may fill one buffer for both sides."""
    if are_detections(value):
        return read_detections(value)
    fix = f"Return an array, a dict of arrays or detections from postprocess. {FORMS}"
    named = value if isinstance(value, Mapping) else {"prediction": value}
    return {str(name): as_numbers(each, "The prediction", fix)[None].copy() for name, each in named.items()}


def _shapes(arrays: Arrays) -> dict[str, list[int]]:
    return {name: list(values.shape[1:]) for name, values in arrays.items()}
