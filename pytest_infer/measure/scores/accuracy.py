"""Scores predictions against labels, from totals over all samples."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.samples import Batch
from pytest_infer.errors import InputError, suggest
from pytest_infer.measure import dataset_pass
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.scores.answers import AnswerLog
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.class_labels import ClassAudit, class_of, column_of
from pytest_infer.measure.scores.classification import ClassCounts, RocArea
from pytest_infer.measure.scores.coco import CocoBoxes
from pytest_infer.measure.scores.mae_rmse import Residuals
from pytest_infer.measure.scores.own_metrics import OwnMetric, OwnMetrics
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.perplexity import TOKENS, Perplexity
from pytest_infer.measure.scores.predictions import as_scores, is_class, plain, shown
from pytest_infer.measure.scores.retrieval import Retrieval
from pytest_infer.measure.scores.segmentation import MeanIou
from pytest_infer.measure.scores.slices import Slices
from pytest_infer.measure.scores.squad import Answers
from pytest_infer.measure.scores.transcripts import ErrorRates
from pytest_infer.measure.scores.worst import add_worst_class
from pytest_infer.results.measurement import RIGHT
from pytest_infer.results.metrics import direction_of, with_at_sign
from pytest_infer.storage.text import composed

Metric = str | OwnMetric
Postprocess = Callable[[Arrays, dict[str, Any]], Any]

_TOP_K = re.compile(r"top([1-9][0-9]*)")
_TALLIES: tuple[type[Tally], ...] = (
    *(ClassCounts, RocArea, CocoBoxes, Answers, MeanIou, Residuals),
    *(Perplexity, ErrorRates, Retrieval),
)
_NAMES = [name for kind in _TALLIES for name in kind.offers]


class Scorer:
    """Takes outputs batch by batch. Of raw outputs it keeps only the best classes and running totals."""

    def __init__(
        self, metrics: Sequence[Metric], postprocess: Postprocess | None, slices: Slices | None = None
    ) -> None:
        names = [with_at_sign(str(metric)) for metric in metrics if not callable(metric)]
        self._depths = [_depth_of(name) for name in names if not any(kind.gives(name) for kind in _TALLIES)]
        kinds = dict.fromkeys(kind for name in names for kind in _TALLIES if kind.gives(name))
        self._tallies = [kind(list(dict.fromkeys(filter(kind.gives, names)))) for kind in kinds]
        self.reads_tokens = Perplexity in kinds
        self.needs_labels = not metrics or any(metric != "perplexity" for metric in metrics)
        self._own = OwnMetrics([metric for metric in metrics if callable(metric)])
        self._by_default = not metrics
        self._depth = max(self._depths, default=5 if self._by_default else 1)
        self._postprocess = postprocess
        self.postprocesses = postprocess is not None
        self._classes = 0
        self._ranked: list[list[Any]] = []
        self._ranks = bool(self._depths) or self._by_default
        self._counts_classes = self._ranks or ClassCounts in kinds
        self._truths: list[Any] = []
        """The labels as top-k compares them. The user's own metrics get them as the dataset gave them."""
        self._audit, self._log, self._slices = ClassAudit(), AnswerLog(), slices
        # A callable gets the best class too. With `auc` alone, no threshold makes a class of a score.
        self._answers_classes = self._counts_classes or not (self._tallies or self.postprocesses)
        self._has_classes = self._counts_classes

    def name_classes(self, names: Mapping[int, str]) -> None:
        for tally in self._tallies:
            tally.class_names = names

    def add(
        self,
        batch: Batch,
        outputs: Arrays,
        classes: Mapping[str, Sequence[Any]] = {},
        tokens: Tokens | None = None,
    ) -> None:
        """`outputs` have one row for each of the batch's samples. `classes` names the columns of some."""
        if self._postprocess is None and len(outputs) != 1:
            raise InputError(
                f"The model has the outputs {list(outputs)}. Say which one to score with output=, "
                "or combine them with postprocess=."
            )
        postprocessed = self.postprocesses
        columns = None if postprocessed else classes.get(next(iter(outputs)))
        takes_classes = self._ranks or any(tally.takes_classes for tally in self._tallies)
        for row, (label, meta) in enumerate(zip(batch.labels, batch.metas, strict=True)):
            sample = dataset_pass.row(outputs, row)
            prediction = self._postprocess(sample, meta) if self._postprocess else next(iter(sample.values()))
            truth = class_of(label, prediction, postprocessed=postprocessed) if takes_classes else label
            if columns and truth is label and (takes_classes or is_class(label)):
                truth = column_of(label, columns)
            read = {TOKENS: tokens.of_sample(row)} if tokens else {}
            for tally in self._tallies:
                try:
                    tally.add_sample(prediction, truth if tally.takes_classes else label, {**meta, **read})
                except InputError as error:
                    raise InputError(f"{tally.names[0]} cannot score sample {meta['id']}. {error}") from None
            if self._counts_classes:
                self._audit.add(prediction, truth)
            if self._ranks:
                self._rank(prediction, truth)
            if self._own.callables:
                self._keep(prediction, label, meta, columns)
            if self._slices:
                self._slices.add(meta)
            self._log.add(prediction, truth, as_class=self._answers_classes)

    def _rank(self, prediction: Any, truth: Any) -> None:
        self._truths.append(truth)
        if is_class(truth) and (scores := as_scores(prediction)) is not None:
            self._classes = scores.size
            # Stable, so that ties go to the first class, as argmax has it.
            self._ranked.append(
                np.argsort(-scores.ravel().astype(float), kind="stable")[: self._depth].tolist()
            )
        else:
            _require_comparable(prediction, truth, postprocessed=self._postprocess is not None)
            self._ranked.append([prediction])

    def _keep(
        self, prediction: Any, label: Any, meta: Mapping[str, Any], columns: Sequence[Any] | None
    ) -> None:
        """Holds a sample for the user's own metrics."""
        if self._postprocess is None:
            scores = as_scores(prediction) if is_class(label) else None
            best = None if scores is None else int(scores.argmax())
            prediction = plain(prediction) if best is None else columns[best] if columns else best
            self._has_classes |= best is not None and not self._tallies
        self._has_classes |= isinstance(prediction, str) and not self._tallies
        self._own.add(prediction, label, meta)

    def finish(self) -> Scores:
        scores = Scores(own=self._own, log=self._log, slices=self._slices.table() if self._slices else None)
        scores.answers = (self._log.classes() if self._has_classes else None) or self._log.numbers()
        self._audit.require_alike()
        self._require_same_sizes()
        depths = ([1, 5] if self._classes > 5 else [1]) if self._by_default else self._depths
        for depth in depths:
            if depth > 1 and not self._classes:
                raise InputError(f"top{depth} needs a score for each class, and integer labels. Use top1.")
            right = [
                any(_same(guess, label) for guess in ranked[:depth])
                for ranked, label in zip(self._ranked, self._truths, strict=True)
            ]
            scores.add(f"top{depth}", SampleValues.of(RIGHT, right))
            scores.better[f"top{depth}"] = "higher"
        for tally in self._tallies:
            tally.finish(scores)
            scores.better.update({name: direction_of(name) for name in tally.names})
        for name, value in self._own.values():
            if name in scores.values:
                raise InputError(f"Two metrics are named {name!r}. Return {{name: value}} from one.")
            scores.values[name] = value
        add_worst_class(scores)
        if self._ranked and all(map(is_class, self._truths)):
            scores.notes += self._stray_labels()
        return scores

    def close(self) -> None:
        for tally in self._tallies:
            tally.close()

    def _require_same_sizes(self) -> None:
        pairs = [(ranked[0], truth) for ranked, truth in zip(self._ranked, self._truths, strict=True)]
        if pairs and all(
            isinstance(g, np.ndarray) and isinstance(t, np.ndarray) and g.size != t.size for g, t in pairs
        ):
            raise InputError(
                f"top1 cannot compare the predictions, such as {shown(pairs[0][0])}, with the labels, "
                f"such as {shown(pairs[0][1])}: no two have the same size. Make them alike with postprocess=."
            )

    def _stray_labels(self) -> list[str]:
        outside = sum(not 0 <= int(plain(label)) < self._classes for label in self._truths)
        note = f"{outside} labels lie outside the model's {self._classes} classes, and count as wrong."
        return [note] if self._classes and outside else []


def _depth_of(metric: str) -> int:
    match = _TOP_K.fullmatch(metric)
    if match is None:
        raise InputError(
            f"There is no metric {metric!r}. {suggest(metric, ['top1', 'top5', *_NAMES])} "
            "A metric of your own is a callable (predictions, labels)."
        )
    return int(match[1])


def _require_comparable(prediction: Any, label: Any, *, postprocessed: bool) -> None:
    guess, truth = plain(prediction), plain(label)
    if postprocessed:
        is_raw_score = is_class(truth) and isinstance(guess, float | list | tuple | np.ndarray)
    else:
        is_raw_score = np.asarray(guess).dtype.kind == "f"
    if (is_raw_score and not is_class(guess)) or isinstance(guess, str) != isinstance(truth, str):
        raise InputError(
            f"top1 cannot compare the prediction, {shown(guess)}, with the label {truth!r:.60}. Give labels "
            "as class numbers, turn each output into a label with postprocess=, or name another metric."
        )


def _same(guess: Any, label: Any) -> bool:
    guess, label = plain(guess), plain(label)
    if isinstance(guess, np.ndarray) or isinstance(label, np.ndarray):
        guess, label = (each.squeeze() if isinstance(each, np.ndarray) else each for each in (guess, label))
        return bool(np.array_equal(guess, label))
    if isinstance(guess, list | tuple) and isinstance(label, list | tuple):
        return list(guess) == list(label)
    if isinstance(guess, str) and isinstance(label, str):
        return composed(guess) == composed(label)
    return bool(guess == label)
