"""How closely one engine's outputs follow a reference's, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import EngineError, InputError
from pytest_infer.measure.agreement.boxes import BoxAgreement
from pytest_infer.measure.agreement.class_axis import Shape
from pytest_infer.measure.agreement.padding import token_axis
from pytest_infer.measure.agreement.totals import NUMBERS, Totals
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.scores.accuracy import Postprocess
from pytest_infer.measure.scores.detections import FORMS, Detections, are_detections, read_detections
from pytest_infer.measure.scores.formulas import FORMULAS
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers
from pytest_infer.measure.similarity import similarity, sqnr_db
from pytest_infer.results.metrics import direction_of
from pytest_infer.wording import figure

_SUM_ROUNDING = 1e-9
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


class Agreement:
    """Takes both sides' outputs batch by batch, and keeps only running totals."""

    def __init__(self, *, classes_expected: bool = False) -> None:
        """`classes_expected` says that the user has asked for a metric of classes."""
        self._classes_expected = classes_expected
        self._totals: defaultdict[str, Totals] = defaultdict(Totals)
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
        `tokens` are those of a language model's inputs, whose padding then counts in no metric.
        """
        for name, actual, expected in self._matched(outputs, reference):
            totals, samples = self._totals[name], ids.get(name, ())
            if tokens is None or (axis := token_axis(name, actual, tokens.mask)) is None:
                totals.add(actual, expected, inputs, samples, None)
                continue
            for row in np.flatnonzero(tokens.mask.any(axis=1)).tolist():
                real, one = tokens.mask[row], slice(row, row + 1)
                ours, theirs = (np.compress(real, each[one], axis) for each in (actual, expected))
                totals.add(
                    ours, theirs, (), samples[one], Tokens(tokens.ids[one, real], tokens.mask[one, real])
                )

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
        return [
            name for name, totals in self._totals.items() if totals.of_tokens and not self._embedding(name)
        ]

    def _embedding(self, name: str) -> str | None:
        totals = self._totals[name]
        return totals.signs.reason(name, classes_expected=self._classes_expected or totals.of_tokens)

    def _metrics(self, name: str) -> dict[str, float]:
        return self._totals[name].metrics(is_embedding=bool(self._embedding(name)))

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
            if (actual.dtype.kind in NUMBERS) != (expected.dtype.kind in NUMBERS):
                raise InputError(
                    f"Output {name!r} is {actual.dtype}, and the reference's is {expected.dtype}. Compare "
                    "another with output=, or make them alike with postprocess=."
                )
            if actual.dtype.kind in NUMBERS:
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
        tokens: Tokens | None = None,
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
                self.add(ours, theirs, inputs, dict.fromkeys(ours, (meta["id"],)), tokens)
        except InputError as error:
            raise InputError(f"agreement() cannot compare sample {meta['id']}. {error}") from None

    def per_sample(self, count: int) -> dict[str, SampleValues]:
        """The scores that follow from the values of these `count` samples, as lost small values do not."""
        found = self._boxes.per_sample() if self._boxes else {}
        each = self._by_output()
        for name in self.scores if len(self._totals) <= _MAX_OUTPUTS_BY_SAMPLE else ():
            outputs = [
                totals.by_sample[name] for output, totals in self._totals.items() if name in each[output]
            ]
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
            name: {"metrics": self._metrics(name), "counts": totals.counts()}
            | ({"worst_sample": sample[1]} if (sample := totals.least_similar) else {})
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
        return min(filter(None, (totals.least_similar for totals in self._totals.values())), default=None)

    def left_out(self) -> dict[str, str]:
        """For a metric that has no meaning for some output, the reason."""
        reasons: dict[str, str] = {}
        for name, totals in self._totals.items():
            if sign := self._embedding(name):
                reason = f"output {name!r} is an embedding, going by its {sign}, so it has no best class"
                reasons |= dict.fromkeys(
                    ("top1_agreement", "kl_divergence"), f"{reason}. Limit cosine instead"
                )
            if totals.values and not totals.has_vectors:
                reason = f"output {name!r} has one value for each sample, whose cosine is always 1 or -1"
                reasons |= dict.fromkeys(
                    ("cosine", "worst_sample_cosine"), f"{reason}. Limit max_abs_diff instead"
                )
        return reasons

    def _by_output(self) -> dict[str, dict[str, float]]:
        each = {name: self._metrics(name) for name in self._totals}
        # Beside its logits, a decoder returns its cache, in which no position stands for a token.
        for name in each.keys() - self._of_tokens if self._of_tokens else ():
            each[name] = {n: v for n, v in each[name].items() if n not in ("top1_agreement", "kl_divergence")}
        return each

    def worst(self) -> tuple[dict[str, float], str | None]:
        """Each metric at its worst over the outputs, and the least similar output if there are several."""
        if self._boxes:
            return self._boxes.metrics(), None
        if not self._totals:
            raise InputError("The model gave no numbers to compare. Score it with accuracy() instead.")
        each, worst = self._by_output(), {}
        for metric in dict.fromkeys(metric for metrics in each.values() for metric in metrics):
            values = [metrics[metric] for metrics in each.values() if metric in metrics]
            worst[metric] = min(values) if direction_of(metric) == "higher" else max(values)
        # An output of one value has no cosine, and must not pass unseen on that of another output.
        for metric in worst.keys() & {"cosine", "worst_sample_cosine"}:
            lacking = (self._totals[name] for name in each if metric not in each[name])
            single = [
                totals for totals in lacking if totals.values and not (totals.has_vectors or totals.labels)
            ]
            worst[metric] = min([worst[metric], *(totals.worst_value_closeness() for totals in single)])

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
