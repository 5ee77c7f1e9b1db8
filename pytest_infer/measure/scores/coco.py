"""COCO's average precision and recall of boxes, computed by pycocotools."""

from __future__ import annotations

import contextlib
import functools
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.measure.scores import average_precision
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.detections import Detections, box_ious, inversion_notes, read_detections
from pytest_infer.measure.scores.formula import CLASS, SAMPLE, Table
from pytest_infer.measure.scores.numbering import Confusion, require_same_box_classes
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.storage.text import fold

_VERY_LOW = 0.05
_SAME_PLACE_IOU = 0.5


class _Figure(NamedTuple):
    table: str
    size: str = "all"
    iou: float | None = None
    most_boxes: int = 100


_SIZES = ("small", "medium", "large")
_FIGURES = {
    "map": _Figure("precision"),
    "map50": _Figure("precision", iou=0.5),
    "map75": _Figure("precision", iou=0.75),
    **{f"map_{size}": _Figure("precision", size) for size in _SIZES},
    **{f"mar{most}": _Figure("recall", most_boxes=most) for most in (1, 10, 100)},
    **{f"mar_{size}": _Figure("recall", size) for size in _SIZES},
}


class CocoBoxes(Tally):
    offers = tuple(_FIGURES)

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        coco, cocoeval = (
            import_optional(module, "pycocotools", extra="coco", needed_by=names[0], error=InputError)
            for module in ("pycocotools.coco", "pycocotools.cocoeval")
        )
        self._index, self._evaluator = coco.COCO, cocoeval.COCOeval
        self._images: list[tuple[Detections, Detections]] = []

    def add_sample(self, prediction: Any, label: Any, meta: Mapping[str, Any]) -> None:
        self.add(prediction, label)
        found, truth = self._images[-1]
        if truth.image_id is None and isinstance(meta.get("image_id"), int):
            self._images[-1] = found, replace(truth, image_id=meta["image_id"])

    def add(self, prediction: Any, label: Any) -> None:
        found = read_detections(prediction)
        classes = [
            self._numbers.get(fold(each), each) if isinstance(each, str) else each for each in found.classes
        ]
        self._images.append((replace(found, classes=classes), read_detections(label, is_label=True)))

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {fold(name): number for number, name in self.class_names.items()}

    def finish(self, scores: Scores) -> None:
        # Equal scores are ranked by image, so COCO's own order is needed for its figures to the last digit.
        order = sorted(range(len(self._images)), key=lambda position: _place(self._images[position]))
        found, truths = zip(*(self._images[position] for position in order), strict=True)
        classes = sorted(
            {kind for each in truths for kind in each.classes}, key=lambda kind: (str(kind), repr(kind))
        )
        require_same_box_classes(_confusion(self._images))
        names = tuple(self.class_names.get(kind, kind) if isinstance(kind, int) else kind for kind in classes)
        evaluation = self._evaluate(found, truths, classes)
        values = {name: _value(evaluation, name) for name in self.names}
        scores.values.update(values)
        matched = functools.cache(functools.partial(_matched_boxes, evaluation, order))
        for name in self.names:
            figure = _FIGURES[name]
            table = matched(figure.size, figure.most_boxes)
            formula = name if figure.iou else "map" if figure.table == "precision" else "mar"
            scores.per_sample[name] = SampleValues(formula, table, len(order), names)
        scores.notes += inversion_notes(sum(each.inverted for each in found))
        if max(values.values()) < _VERY_LOW:
            scores.notes.append(
                f"{self.names[0]} is near 0: check that postprocess gives boxes in the labels' units, and "
                "numbers the classes as they do"
            )

    def _evaluate(
        self, found: Sequence[Detections], truths: Sequence[Detections], classes: Sequence[int | str]
    ) -> Any:
        if not classes:
            raise InputError(f"{self.names[0]} has nothing to score: no label holds a box. Check the labels.")
        ids = {kind: number for number, kind in enumerate(classes, 1)}
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = self._evaluator(self._indexed(truths, ids), self._indexed(found, ids), "bbox")
            # Each size costs a pass over all the boxes.
            params, sizes = evaluation.params, list(dict.fromkeys(_FIGURES[name].size for name in self.names))
            params.areaRng = [params.areaRng[params.areaRngLbl.index(size)] for size in sizes]
            params.areaRngLbl = sizes
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation

    def _indexed(self, images: Sequence[Detections], ids: Mapping[int | str, int]) -> Any:
        records: list[dict[str, Any]] = []
        for image_id, image in enumerate(images):
            columns = (each.tolist() for each in (image.boxes, image.scores, image.areas, image.crowds))
            for kind, box, score, area, crowd in zip(image.classes, *columns, strict=True):
                if kind in ids:
                    # Ids start at 1, since pycocotools takes 0 for no match.
                    keys = {"id": len(records) + 1, "image_id": image_id, "category_id": ids[kind]}
                    records.append({**keys, "bbox": box, "score": score, "area": area, "iscrowd": crowd})
        index = self._index()
        index.dataset = {
            "images": [{"id": image_id} for image_id in range(len(images))],
            "categories": [{"id": number} for number in ids.values()],
            "annotations": records,
        }
        index.createIndex()
        return index


def _confusion(images: Sequence[tuple[Detections, Detections]]) -> Confusion:
    """The class of each labelled box, with that of the most confident box that was found in its place."""
    confusion: Confusion = Counter()
    for found, truth in images:
        if len(found) and len(truth):
            overlaps = box_ious(truth.boxes, found.boxes) >= _SAME_PLACE_IOU
            best = np.where(overlaps, found.scores, -np.inf).argmax(axis=1)
            matched = np.flatnonzero(overlaps.any(axis=1))
            confusion.update((truth.classes[at], found.classes[best[at]]) for at in matched)
    return confusion


def _place(image: tuple[Detections, Detections]) -> float:
    return next((each.image_id for each in reversed(image) if each.image_id is not None), float("inf"))


def _matched_boxes(evaluation: Any, positions: Sequence[int], size: str, most_boxes: int) -> Table:
    """The table that `average_precision` describes. `positions` has each image's place among the samples."""
    areas = evaluation.params.areaRng[evaluation.params.areaRngLbl.index(size)]
    # There is one of these for each class of each image, in the order that decides between equal scores.
    matches = [each for each in evaluation.evalImgs if each and each["aRng"] == areas]
    owners = np.array([(positions[each["image_id"]], each["category_id"] - 1) for each in matches])
    wanted = np.array([np.count_nonzero(each["gtIgnore"] == 0) for each in matches])
    labels = np.column_stack([owners, wanted, np.tile([-1, 0, 0], (len(wanted), 1))])[wanted > 0]

    scores = [each["dtScores"][:most_boxes] for each in matches]
    matched, ignored = (
        np.hstack([each[key][:, :most_boxes] for each in matches]) > 0 for key in ("dtMatches", "dtIgnore")
    )
    ranks = np.argsort(np.argsort(-np.concatenate(scores), kind="stable"))
    bits = 1 << np.arange(len(matched))
    columns = [np.zeros(len(ranks)), ranks, bits @ (matched & ~ignored), bits @ ignored]
    boxes = np.column_stack([np.repeat(owners, list(map(len, scores)), axis=0), *columns])
    table = average_precision.ranked(np.concatenate([labels, boxes[~ignored.all(axis=0)]]))
    return table[np.lexsort((table[:, CLASS], table[:, SAMPLE]))]


def _value(evaluation: Any, name: str) -> float:
    figure, params = _FIGURES[name], evaluation.params
    size, most_boxes = params.areaRngLbl.index(figure.size), params.maxDets.index(figure.most_boxes)
    values = evaluation.eval[figure.table][..., size, most_boxes]
    if figure.iou is not None:
        values = values[abs(params.iouThrs - figure.iou).argmin()]
    # A class with no box of this size is marked -1.
    if not (known := values[values >= 0]).size:
        kind = "box" if figure.size == "all" else f"{figure.size} box"
        raise InputError(
            f"{name} has nothing to score: no label holds a {kind} that is not a crowd. "
            "Leave it out, or score more samples."
        )
    return float(known.mean())
