"""How closely one detector's boxes follow a reference's, accumulated image by image."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.detections import Detections, box_ious, inversion_notes
from pytest_infer.measure.scores.per_sample import SampleValues

_MIN_IOU = 0.5
_NAMED_SAMPLES = 3


class BoxAgreement:
    def __init__(self) -> None:
        self._inverted, self._max_score_diff = 0, 0.0
        self._counts: list[tuple[int, int, int, float]] = []
        """For each sample: the boxes that were found, expected and matched, and the matches' total IoU."""
        self._unmatched: list[tuple[str, int, int]] = []
        """A sample's id, and how many of its boxes are missing and extra."""

    def add(self, ours: Detections, theirs: Detections, sample_id: str) -> None:
        matches = list(_matches(ours, theirs))
        self._max_score_diff = max([self._max_score_diff, *(score_diff for _, score_diff in matches)])
        self._counts.append((len(ours), len(theirs), len(matches), sum(iou for iou, _ in matches)))
        self._inverted += ours.inverted + theirs.inverted
        if len(matches) < max(len(ours), len(theirs)):
            self._unmatched.append((sample_id, len(theirs) - len(matches), len(ours) - len(matches)))

    def per_sample(self) -> dict[str, SampleValues]:
        found, expected, matches, ious = np.array(self._counts).T
        quotients = {
            "box_f1": (2 * matches, found + expected),
            "box_precision": (matches, found),
            "box_recall": (matches, expected),
            "box_iou": (ious, matches),
        }
        return {name: SampleValues.of(name, *columns) for name, columns in quotients.items()}

    def metrics(self) -> dict[str, float]:
        if not any(map(any, self._counts)):
            raise InputError(
                "Neither the model nor the reference found a box, so there is nothing to compare. "
                "Give a dataset= with objects in it, or lower the threshold in postprocess."
            )
        metrics = {name: rows.value() or 0.0 for name, rows in self.per_sample().items()}
        return metrics | ({"max_score_diff": self._max_score_diff} if metrics["box_iou"] else {})

    def notes(self) -> list[str]:
        worst = heapq.nlargest(_NAMED_SAMPLES, self._unmatched, key=lambda each: each[1] + each[2])
        named = ", ".join(f"{name} ({missing} missing, {extra} extra)" for name, missing, extra in worst)
        return ([f"boxes differ most on {named}"] if worst else []) + inversion_notes(self._inverted)


def _matches(ours: Detections, theirs: Detections) -> Iterator[tuple[float, float]]:
    """The IoU and the difference in score of each pair. The closest boxes pair first, each only once."""
    our_classes, their_classes = np.array(ours.classes, object), np.array(theirs.classes, object)
    for kind in dict.fromkeys(ours.classes):
        mine, other = our_classes == kind, their_classes == kind
        ious = box_ious(ours.boxes[mine], theirs.boxes[other])
        rows, columns = np.nonzero(ious >= _MIN_IOU)
        overlaps = ious[rows, columns]
        score_diffs = np.abs(ours.scores[mine][rows] - theirs.scores[other][columns])
        taken_rows, taken_columns = set(), set()
        for pair in np.lexsort((score_diffs, -overlaps)):
            if rows[pair] not in taken_rows and columns[pair] not in taken_columns:
                taken_rows.add(rows[pair])
                taken_columns.add(columns[pair])
                yield float(overlaps[pair]), float(score_diffs[pair])
