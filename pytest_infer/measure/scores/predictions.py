"""Reads one sample's prediction or label, in whichever type the user's code gave it."""

from __future__ import annotations

import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.copy()
    return value


def is_class(label: Any) -> bool:
    label = label.item() if isinstance(label, np.ndarray | np.bool_) and label.size == 1 else label
    return isinstance(label, numbers.Integral) or (isinstance(label, float | np.floating) and label % 1 == 0)


def as_scores(prediction: Any) -> NDArray[Any] | None:
    """The prediction, if it is one axis of numbers, with or without axes of size 1 around it."""
    if isinstance(prediction, list | tuple) and all(isinstance(x, float | np.floating) for x in prediction):
        prediction = np.array(prediction)
    is_scores = (
        isinstance(prediction, np.ndarray)
        and prediction.dtype.kind in "fiu"
        and 1 < prediction.size == max(prediction.shape)
    )
    if is_scores and np.isnan(prediction).any():
        raise InputError("A prediction's scores hold NaN. Check what postprocess= computes.")
    return prediction if is_scores else None


def as_numbers(value: Any, subject: str, fix: str, *, infinities: bool = False) -> NDArray[Any]:
    """An array of numbers, by default finite. `subject` starts the error's message, and `fix` ends it."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{subject} is {shown(value)}, which is not made of numbers. {fix}")
    if array.dtype.kind == "f" and (np.isnan(array).any() if infinities else not np.isfinite(array).all()):
        raise InputError(f"{subject} holds NaN or infinity. Check what computes it.")
    return array


def shown(value: Any) -> str:
    value = plain(value)
    return f"an array of shape {list(value.shape)}" if isinstance(value, np.ndarray) else reprlib.repr(value)
