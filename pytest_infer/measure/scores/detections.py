"""One image's boxes, read from COCO's records or from a dict of arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.predictions import as_numbers, is_class, plain, shown

FORMS = (
    'Detections are {"boxes": [[x1, y1, x2, y2], ...], "labels": [...], "scores": [...]}, or a list of '
    '{"bbox": [x, y, width, height], "category_id": ..., "score": ...}.'
)
# A key of COCO's records, and the key of the same values in a dict of arrays.
_KEYS = {"bbox": "boxes", "category_id": "labels", "score": "scores"}


@dataclass(frozen=True)
class Detections:
    boxes: NDArray[np.float64]
    """A row of x, y, width and height for each."""
    classes: list[int | str]
    scores: NDArray[np.float64]
    areas: NDArray[np.float64]
    crowds: NDArray[np.bool_]
    inverted: int
    """How many had a negative width or height, which is now 0."""
    image_id: int | None

    def __len__(self) -> int:
        return len(self.classes)


def are_detections(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "boxes" in value
    return isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value)


def read_detections(value: Any, *, is_label: bool = False) -> Detections:
    subject = "The label" if is_label else "The prediction"
    if not are_detections(value):
        raise InputError(f"{subject} is {shown(value)}. {FORMS}")
    needed = {key: column for key, column in _KEYS.items() if not (is_label and key == "score")}
    as_corners = isinstance(value, Mapping)
    for each, keys in [(value, needed.values())] if as_corners else [(record, needed) for record in value]:
        if missing := [key for key in keys if key not in each]:
            raise InputError(f"{subject} has no {missing[0]!r}. {FORMS}")
    columns = value if as_corners else _columns(value, needed)

    boxes = as_numbers(columns["boxes"], f"{subject}'s list of boxes", FORMS).astype(np.float64)
    if boxes.size and boxes.shape[-1:] != (4,):
        raise InputError(f"{subject}'s boxes have shape {list(boxes.shape)}, not 4 numbers each. {FORMS}")
    boxes = boxes.reshape(-1, 4)
    if as_corners:
        boxes[:, 2:] -= boxes[:, :2]
    inverted = int((boxes[:, 2:] < 0).any(axis=1).sum())
    if inverted and is_label:
        raise InputError(f"The label has a box of negative width or height. {FORMS}")
    boxes[:, 2:] = boxes[:, 2:].clip(min=0)

    def column(key: str, default: NDArray[Any]) -> NDArray[np.float64]:
        values = as_numbers(columns.get(key, default), f"{subject}'s {key!r}", FORMS)
        return _one_each(values, len(boxes), subject, key).astype(np.float64)

    zeros, box_areas = np.zeros(len(boxes)), boxes[:, 2] * boxes[:, 3]
    image_id = plain(columns.get("image_id"))
    return Detections(
        boxes=boxes,
        classes=_classes(columns["labels"], len(boxes), subject),
        scores=zeros if is_label else column("scores", zeros),
        areas=column("area", box_areas) if is_label else box_areas,
        crowds=(column("iscrowd", zeros) if is_label else zeros) != 0,
        inverted=inverted,
        image_id=image_id if isinstance(image_id, int) else None,
    )


def box_ious(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[Any]:
    """The intersection over union of each of our boxes with each of theirs."""
    one, two = ours[:, None], theirs[None]
    starts = np.maximum(one[..., :2], two[..., :2])
    ends = np.minimum(one[..., :2] + one[..., 2:], two[..., :2] + two[..., 2:])
    shared = (ends - starts).clip(min=0).prod(axis=-1)
    union = one[..., 2:].prod(axis=-1) + two[..., 2:].prod(axis=-1) - shared
    ious = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
    # Equal boxes match even where clipping to the image has left them no area.
    return np.where((one == two).all(axis=-1), 1.0, ious.clip(max=1))


def inversion_notes(count: int) -> list[str]:
    note = f'{count} predicted boxes have a negative width or height; "boxes" takes corners, "bbox" a size'
    return [note] if count else []


def _columns(records: Sequence[Mapping[str, Any]], needed: Mapping[str, str]) -> dict[str, Any]:
    columns: dict[str, Any] = {column: [each[key] for each in records] for key, column in needed.items()}
    columns["iscrowd"] = [each.get("iscrowd", 0) for each in records]
    if all("area" in each for each in records):
        columns["area"] = [each["area"] for each in records]
    return columns | {"image_id": records[0].get("image_id") if records else None}


def _one_each(values: NDArray[Any], count: int, subject: str, key: str) -> NDArray[Any]:
    if values.size != count:
        raise InputError(f"{subject} has {count} boxes and {values.size} in {key!r}. Give one for each box.")
    return values.ravel()


def _classes(values: Any, count: int, subject: str) -> list[int | str]:
    listed = values if isinstance(values, list | tuple) else np.asarray(values)
    classes = [plain(each) for each in _one_each(np.array(listed, object), count, subject, "labels")]
    for each in classes:
        if not (isinstance(each, str) or is_class(each)):
            raise InputError(f"{subject} has the class {shown(each)}. Give a whole number or a name.")
    return [each if isinstance(each, str) else int(each) for each in classes]
