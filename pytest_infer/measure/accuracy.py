"""Scores predictions against labels, from totals over all samples."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.assets.samples import Batch
from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import InputError, suggest

Metric = str | Callable[[list[Any], list[Any]], Any]
Postprocess = Callable[[Arrays, dict[str, Any]], Any]

_TOP_K = re.compile(r"top([1-9][0-9]*)")
_VERY_LOW_TOP1 = 0.3


@dataclass
class Scores:
    values: dict[str, Any] = field(default_factory=dict)
    right: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For the metrics that count samples, which ones were right."""
    notes: list[str] = field(default_factory=list)


class Scorer:
    """Takes outputs batch by batch. Of raw outputs it keeps only the best classes."""

    def __init__(self, metrics: Sequence[Metric], postprocess: Postprocess | None) -> None:
        self._depths = [_depth_of(metric) for metric in metrics if not callable(metric)]
        self._callables = [metric for metric in metrics if callable(metric)]
        self._by_default = not metrics
        self._depth = max(self._depths, default=5 if self._by_default else 1)
        self._postprocess = postprocess
        self._classes = 0
        self._labels: list[Any] = []
        self._predictions: list[Any] = []
        self._ranked: list[list[Any]] = []

    def add(self, batch: Batch, outputs: Arrays) -> None:
        """`outputs` have one row for each of the batch's samples."""
        if self._postprocess is None and len(outputs) != 1:
            raise InputError(
                f"The model has the outputs {list(outputs)}. Say which one to score with output=, "
                "or combine them with postprocess=."
            )
        for row, (label, meta) in enumerate(zip(batch.labels, batch.metas, strict=True)):
            sample = {name: values[row] for name, values in outputs.items()}
            prediction = self._postprocess(sample, meta) if self._postprocess else next(iter(sample.values()))
            self._add_sample(prediction, label)

    def _add_sample(self, prediction: Any, label: Any) -> None:
        self._labels.append(label)
        ranked = [prediction]
        if _is_class(label) and (scores := _as_scores(prediction)) is not None:
            self._classes = scores.size
            # Stable, so that ties go to the first class, as argmax has it.
            ranked = np.argsort(-scores.ravel().astype(float), kind="stable")[: self._depth].tolist()
        elif self._depths or self._by_default:
            _require_comparable(prediction, label, postprocessed=self._postprocess is not None)
        if self._depths or self._by_default:
            self._ranked.append(ranked)
        if self._callables:
            self._predictions.append(prediction if self._postprocess else _plain(ranked[0]))

    def finish(self) -> Scores:
        scores = Scores()
        depths = ([1, 5] if self._classes > 5 else [1]) if self._by_default else self._depths
        for depth in depths:
            if depth > 1 and not self._classes:
                raise InputError(f"top{depth} needs a score for each class, and integer labels. Use top1.")
            right = [
                any(_same(guess, label) for guess in ranked[:depth])
                for ranked, label in zip(self._ranked, self._labels, strict=True)
            ]
            scores.right[f"top{depth}"] = np.array(right, bool)
            scores.values[f"top{depth}"] = sum(right) / len(right)
        for metric in self._callables:
            for name, value in _called(metric, self._predictions, self._labels).items():
                if name in scores.values:
                    raise InputError(f"Two metrics are named {name!r}. Return {{name: value}} from one.")
                scores.values[name] = value
        if self._ranked and all(map(_is_class, self._labels)):
            scores.notes += self._label_hints()
        return scores

    def _label_hints(self) -> list[str]:
        labels = [int(_plain(label)) for label in self._labels]

        def top1(shift: int) -> float:
            pairs = zip(self._ranked, labels, strict=True)
            return sum(_same(ranked[0], label + shift) for ranked, label in pairs) / len(labels)

        hints = []
        if (score := top1(0)) < _VERY_LOW_TOP1:
            hints = [
                f"top1 would be {shifted:.4g} with every label shifted by {shift:+d}: one side may count "
                f"a background class. Add {shift} to the dataset's label_offset=."
                for shift in (1, -1)
                if (shifted := top1(shift)) > max(_VERY_LOW_TOP1, 3 * score)
            ]
        if self._classes and (outside := sum(not 0 <= label < self._classes for label in labels)):
            hints.append(
                f"{outside} labels lie outside the model's {self._classes} classes, and count as wrong."
            )
        return hints


def _depth_of(metric: object) -> int:
    match = _TOP_K.fullmatch(str(metric))
    if match is None:
        raise InputError(
            f"There is no metric {metric!r}. {suggest(str(metric), ['top1', 'top5'])} "
            "A metric of your own is a callable (predictions, labels)."
        )
    return int(match[1])


def _called(metric: Callable[..., Any], predictions: list[Any], labels: list[Any]) -> Mapping[str, Any]:
    value = metric(list(predictions), list(labels))
    if isinstance(value, Mapping):
        return value
    name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
    if not name.isidentifier():
        raise InputError("A lambda has no name for its metric. Use def, or return {name: value}.")
    return {name: value}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.copy()
    return value


def _is_class(label: Any) -> bool:
    label = label.item() if isinstance(label, np.ndarray) and label.size == 1 else label
    return isinstance(label, numbers.Integral) or (isinstance(label, float | np.floating) and label % 1 == 0)


def _as_scores(prediction: Any) -> NDArray[Any] | None:
    """The prediction, if it is one axis of numbers, with or without axes of size 1 around it."""
    if isinstance(prediction, list | tuple) and all(isinstance(x, float | np.floating) for x in prediction):
        prediction = np.array(prediction)
    is_scores = (
        isinstance(prediction, np.ndarray)
        and prediction.dtype.kind in "fiu"
        and 1 < prediction.size == max(prediction.shape)
    )
    return prediction if is_scores else None


def _require_comparable(prediction: Any, label: Any, *, postprocessed: bool) -> None:
    guess, truth = _plain(prediction), _plain(label)
    if postprocessed:
        is_raw_score = _is_class(truth) and isinstance(guess, float | list | tuple | np.ndarray)
    else:
        is_raw_score = np.asarray(guess).dtype.kind == "f"
    if (is_raw_score and not _is_class(guess)) or isinstance(guess, str) != isinstance(truth, str):
        shown = f"an array of shape {list(guess.shape)}" if isinstance(guess, np.ndarray) else repr(guess)
        raise InputError(
            f"top1 cannot compare the prediction, {shown}, with the label {truth!r:.60}. Give labels as "
            "class numbers, or turn each output into a label with postprocess=."
        )


def _same(guess: Any, label: Any) -> bool:
    guess, label = _plain(guess), _plain(label)
    if isinstance(guess, np.ndarray) or isinstance(label, np.ndarray):
        return bool(np.array_equal(guess, label))
    return bool(guess == label)
