"""How closely one engine's outputs follow a reference's, accumulated batch by batch."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import EngineError, InputError
from pytest_infer.measure import logits
from pytest_infer.measure.agreement.boxes import BoxAgreement
from pytest_infer.measure.agreement.class_axis import Shape, class_axis
from pytest_infer.measure.agreement.distributions import Distributions
from pytest_infer.measure.agreement.small_values import SmallValues
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.scores.accuracy import Postprocess
from pytest_infer.measure.scores.detections import FORMS, Detections, are_detections, read_detections
from pytest_infer.measure.scores.formulas import FORMULAS
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers
from pytest_infer.measure.similarity import similarity, sqnr_db
from pytest_infer.results.metrics import direction_of
from pytest_infer.wording import figure

# Keeps an error of exactly 1000 in its own decade, however the logarithm rounds.
_LOG_ROUNDING = 1e-12
_SUM_ROUNDING = 1e-9
_NUMBERS = "fiub"
# With more outputs, such as a decoder's cache, the values of single samples would make a baseline large.
_MAX_OUTPUTS_BY_SAMPLE = 8

# A baseline compares these. A cosine is blind to a change of scale, which `sqnr_db` sees.
_SCORES = dict.fromkeys(
    (
        "cosine",
        "sqnr_db",
        "top1_agreement",
        "equal_share",
        "box_f1",
        "box_precision",
        "box_recall",
        "box_iou",
    ),
    "higher",
)


@dataclass
class _Totals:
    """The running sums of one output."""

    sums: NDArray[Any] = field(default_factory=lambda: np.zeros(4))
    """The arguments of `similarity`."""
    small: SmallValues = field(default_factory=SmallValues)
    error_sum: float = 0.0
    error_max: float = 0.0
    values: int = 0
    rows: int = 0
    same_rows: int = 0
    labels: int = 0
    """How many values are text, whole numbers or booleans, of which only equal ones agree."""
    same_labels: int = 0
    worst_sample: tuple[float, str] | None = None
    """The lowest cosine of one sample, and that sample's id."""
    decades: Counter[int] = field(default_factory=Counter)
    """How many values differ by at most 10 to this power, and by more than a tenth of that."""
    distributions: Distributions = field(default_factory=Distributions)
    of_tokens: bool = False
    """True for a language model's logits, in which padding does not count."""
    by_sample: defaultdict[str, array[float]] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    """For each metric, one sample's row after another, as the metric's formula takes them."""

    def add_text(self, actual: NDArray[Any], reference: NDArray[Any], sample: str) -> None:
        """Takes the logits of one text's own tokens, a part at a time, since they can take gigabytes."""
        self.of_tokens, before = True, self.sums.copy()
        self.distributions.add(actual, reference)
        for block in logits.blocks(actual):
            self._add_numbers(actual[block], reference[block], ())
        self._note_worst([similarity(*self.sums - before)["cosine"]], [sample])
        self._keep_energies((self.sums - before)[1:])

    def add(
        self,
        actual: NDArray[Any],
        reference: NDArray[Any],
        inputs: Sequence[Shape],
        ids: Sequence[str],
        tokens: Tokens | None,
    ) -> None:
        """`ids` are those of the samples, if the values can be split among them."""
        if actual.dtype.kind != "f" and reference.dtype.kind != "f":
            same = np.asarray(actual == reference)
            self.labels += same.size
            self.same_labels += int(same.sum())
            self._keep_share("equal_share", same, ids)
        if actual.dtype.kind in _NUMBERS:
            self._add_numbers(actual, reference, ids)
            axis = class_axis(actual.shape, inputs)
            same = np.empty(0) if axis is None else actual.argmax(axis) == reference.argmax(axis)
            if axis == actual.ndim - 1 and actual.dtype.kind == "f":
                self._add_distributions(actual, reference, tokens)
        elif ids:
            self._note_worst(same.reshape(len(ids), -1).mean(axis=1), ids)
        self.rows += same.size
        self.same_rows += int(same.sum())
        self._keep_share("top1_agreement", same, ids)

    def _keep_share(self, metric: str, same: NDArray[Any], ids: Sequence[str]) -> None:
        if ids and same.size and not same.size % len(ids):
            for count in np.reshape(same, (len(ids), -1)).sum(axis=1).tolist():
                self.by_sample[metric].extend((count, same.size // len(ids)))

    def _keep_energies(self, energies: NDArray[Any]) -> None:
        for metric in ("cosine", "sqnr_db"):
            self.by_sample[metric].extend(energies.ravel().tolist())

    def _add_distributions(
        self, actual: NDArray[Any], reference: NDArray[Any], tokens: Tokens | None
    ) -> None:
        """An output holds logits of tokens if it has a row for each position, and a column for each id."""
        if tokens is None or actual.shape[:-1] != tokens.mask.shape:
            self.of_tokens, rows = False, np.ones(actual.shape[:-1], bool)
        else:
            so_far = self.of_tokens or not self.distributions.rows
            self.of_tokens, rows = so_far and bool(tokens.ids.max() < actual.shape[-1]), tokens.mask
        self.distributions.add(actual[rows], reference[rows])

    def _add_numbers(self, actual: NDArray[Any], reference: NDArray[Any], ids: Sequence[str]) -> None:
        ours, theirs = (
            np.nan_to_num(np.atleast_1d(each).astype(np.float64), posinf=0, neginf=0)
            for each in (actual, reference)
        )
        error = np.abs(ours - theirs)
        terms = np.stack([ours * theirs, np.square(ours), np.square(theirs), np.square(error)])
        by_sample = terms.reshape(4, len(ids) or 1, -1).sum(axis=2)
        self.sums += by_sample.sum(axis=1)
        self.small.add(terms, theirs)
        if ids:
            self._note_worst([similarity(*each)["cosine"] for each in by_sample.T], ids)
            self._keep_energies(by_sample[1:].T)
        self.error_sum += float(error.sum())
        self.error_max = max(self.error_max, float(error.max()))
        self.values += error.size
        if (unequal := error[(error > 0) & (error < math.inf)]).size:
            powers = np.ceil(np.log10(unequal) - _LOG_ROUNDING).astype(np.intp)
            lowest = int(powers.min())
            self.decades.update(dict(enumerate(np.bincount(powers - lowest).tolist(), lowest)))

    def _note_worst(self, cosines: Sequence[float] | NDArray[Any], ids: Sequence[str]) -> None:
        at = int(np.argmin(cosines))
        if self.worst_sample is None or cosines[at] < self.worst_sample[0]:
            self.worst_sample = float(cosines[at]), ids[at]

    def metrics(self) -> dict[str, float]:
        """This output's metrics. Where its small values are lost, they give the cosine and `sqnr_db`."""
        metrics = {}
        if self.values:
            metrics = similarity(*self.sums)
            if lost := self.small.lost():
                metrics = {name: min(value, lost.metrics[name]) for name, value in metrics.items()}
            metrics |= {"max_abs_diff": self.error_max, "mean_abs_diff": self.error_sum / self.values}
        if self.distributions.rows:
            metrics |= self.distributions.metrics()
        if self.rows and not self.of_tokens:
            metrics["top1_agreement"] = self.same_rows / self.rows
        if self.labels:
            metrics["equal_share"] = self.same_labels / self.labels
        if self.worst_sample and self.values:
            metrics["worst_sample_cosine"] = self.worst_sample[0]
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

    def add(
        self,
        outputs: Arrays,
        reference: Arrays,
        inputs: Sequence[Shape] = (),
        ids: Mapping[str, Sequence[str]] = {},
        tokens: Tokens | None = None,
    ) -> None:
        """The shapes of the `inputs` show which outputs are maps of an image.

        `ids` has the samples' ids for each output that can be split among them along its first axis.
        `tokens` are those of a language model's inputs.
        """
        for name, actual, expected in self._matched(outputs, reference):
            self._totals[name].add(actual, expected, inputs, ids.get(name, ()), tokens)

    def add_texts(
        self, outputs: Arrays, reference: Arrays, mask: NDArray[np.bool_], ids: Sequence[str]
    ) -> None:
        """For a language model that padded the texts itself, so that no metric counts the padding."""
        for name, actual, expected in self._matched(outputs, reference):
            for row, sample in enumerate(ids):
                self._totals[name].add_text(actual[row, mask[row]], expected[row, mask[row]], sample)

    @property
    def scores(self) -> dict[str, str]:
        """The direction of each metric that a baseline compares. The divergence counts only for tokens."""
        return _SCORES | ({"kl_divergence": "lower"} if self._of_tokens else {})

    @property
    def _of_tokens(self) -> list[str]:
        return [name for name, totals in self._totals.items() if totals.of_tokens]

    def _matched(
        self, outputs: Arrays, reference: Arrays
    ) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
        if (matched := renamed(outputs, reference)) is None:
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
            if actual.dtype.kind == "c":
                actual, expected = (np.stack([each.real, each.imag], axis=-1) for each in (actual, expected))
            if (actual.dtype.kind in _NUMBERS) != (expected.dtype.kind in _NUMBERS):
                raise InputError(
                    f"Output {name!r} is {actual.dtype}, and the reference's is {expected.dtype}. Compare "
                    "another with output=, or make them alike with postprocess=."
                )
            if actual.dtype.kind in _NUMBERS:
                _require_same_infinities(name, actual, expected)
            else:
                actual, expected = (_as_text(each) for each in (actual, expected))
            if actual.size:
                yield name, actual, expected

    def add_sample(
        self,
        outputs: Arrays,
        reference: Arrays,
        postprocess: Postprocess,
        meta: Mapping[str, Any],
        inputs: Sequence[Shape] = (),
    ) -> None:
        """Compares what `postprocess` makes of one sample's outputs: detections, or numbers."""
        sides = (outputs, renamed(outputs, reference) or reference)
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
                self.add(ours, theirs, inputs, dict.fromkeys(ours, (meta["id"],)))
        except InputError as error:
            raise InputError(f"agreement() cannot compare sample {meta['id']}. {error}") from None

    def per_sample(self, count: int) -> dict[str, SampleValues]:
        """The scores that follow from the values of these `count` samples, as lost small values do not."""
        found = self._boxes.per_sample() if self._boxes else {}
        for name in _SCORES if len(self._totals) <= _MAX_OUTPUTS_BY_SAMPLE else ():
            outputs = [each.by_sample[name] for each in self._totals.values() if name in each.by_sample]
            if outputs and all(len(each) == count * FORMULAS[name].columns for each in outputs):
                found[name] = SampleValues.of(name, *(np.reshape(each, (count, -1)) for each in outputs))
        worst = self.worst()[0]
        return {
            name: rows
            for name, rows in found.items()
            if math.isclose(rows.value() or 0, worst.get(name, math.nan), abs_tol=_SUM_ROUNDING)
        }

    def differences(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"metrics": totals.metrics(), "counts": totals.counts()}
            | ({"worst_sample": totals.worst_sample[1]} if totals.worst_sample else {})
            for name, totals in self._totals.items()
        }

    def notes(self) -> list[str]:
        notes = self._boxes.notes() if self._boxes else []
        for name, totals in self._totals.items():
            if lost := totals.small.lost():
                whole = figure(similarity(*totals.sums)["cosine"])
                notes.append(
                    f"output {name!r} has lost its small values: {lost.description}. Its cosine and "
                    f"sqnr_db are theirs; the large values alone would make the cosine {whole}"
                )
            if unequal := totals.labels - totals.same_labels:
                kind = "whole numbers" if totals.values else "texts"
                notes.append(
                    f"{unequal} of the {totals.labels} {kind} of output {name!r} differ from the reference's"
                )
        return notes

    def worst_sample(self) -> tuple[float, str] | None:
        """The lowest cosine of one sample in one output, or share of equal texts, and that sample's id."""
        return min(filter(None, (totals.worst_sample for totals in self._totals.values())), default=None)

    def worst(self) -> tuple[dict[str, float], str | None]:
        """Each metric at its worst over the outputs, and the least similar output if there are several."""
        if self._boxes:
            return self._boxes.metrics(), None
        if not self._totals:
            raise InputError("The model gave no numbers to compare. Score it with accuracy() instead.")
        each = {name: totals.metrics() for name, totals in self._totals.items()}
        # Beside its logits, a decoder returns its cache, in which no position stands for a token.
        for name in each.keys() - self._of_tokens if self._of_tokens else ():
            each[name] = {n: v for n, v in each[name].items() if n not in ("top1_agreement", "kl_divergence")}
        worst = {}
        for metric in dict.fromkeys(metric for metrics in each.values() for metric in metrics):
            values = [metrics[metric] for metrics in each.values() if metric in metrics]
            worst[metric] = min(values) if direction_of(metric) == "higher" else max(values)

        def closeness_db(name: str) -> float:
            share = each[name].get("equal_share", 1)
            return each[name].get("sqnr_db", sqnr_db(1, 1 - share))

        return worst, min(each, key=closeness_db) if len(each) > 1 else None


def _require_same_infinities(name: str, actual: NDArray[Any], reference: NDArray[Any]) -> None:
    if count := int(((np.isinf(actual) | np.isinf(reference)) & (actual != reference)).sum()):
        raise EngineError(
            f"Output {name!r} and the reference's are infinite in different places: {count} of {actual.size} "
            "values. Check whether this precision overflows, or changes a mask."
        )


def _as_text(values: NDArray[Any]) -> NDArray[Any]:
    texts = [
        each.decode(errors="replace") if isinstance(each, bytes) else each for each in values.ravel().tolist()
    ]
    return np.array(texts, object).reshape(values.shape)


def renamed(outputs: Arrays, reference: Arrays) -> Arrays | None:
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
    return {
        str(name): (
            np.array(each, object)
            if isinstance(each, str)
            else as_numbers(each, "The prediction", fix, infinities=True)
        )[None].copy()
        for name, each in named.items()
    }


def _shapes(arrays: Arrays) -> dict[str, list[int]]:
    return {name: list(values.shape[1:]) for name, values in arrays.items()}
