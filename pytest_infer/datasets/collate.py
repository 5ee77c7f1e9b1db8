"""Turns what `preprocess` and `collate` return into arrays, and stacks samples into a batch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError

Inputs = NDArray[Any] | dict[str, NDArray[Any]]


def as_inputs(value: Any, origin: str) -> Inputs:
    """Converts a value to arrays. They are copies, because user code may reuse one buffer.

    `origin` says where the value came from, as the start of an error message.
    """
    if not isinstance(value, Mapping):
        return _as_array(value, origin)
    if not value:
        raise InputError(f"{origin} is an empty dict. Give an array for each input of the model.")
    return {str(name): _as_array(item, f"{origin}, under {name!r},") for name, item in value.items()}


def stack(values: list[Inputs], ids: list[str]) -> Inputs:
    names = [sorted(value) if isinstance(value, dict) else "one array" for value in values]
    for found, sample_id in zip(names, ids, strict=True):
        if found != names[0]:
            raise InputError(
                f"Sample {ids[0]} has {names[0]}, but {sample_id} has {found}. "
                "Give the same inputs for every sample."
            )
    same: list[Any] = values
    if isinstance(values[0], dict):
        return {name: _stack([value[name] for value in same], ids, f" in {name!r}") for name in values[0]}
    return _stack(same, ids, "")


def _stack(arrays: list[NDArray[Any]], ids: list[str], place: str) -> NDArray[Any]:
    for array, sample_id in zip(arrays, ids, strict=True):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"Samples of different shapes{place} cannot share a batch: {ids[0]} is {arrays[0].shape} "
                f"and {sample_id} is {array.shape}. Resize them in preprocess=, or pad them with collate=."
            )
    batch = np.array(arrays) if arrays[0].dtype.kind != "O" else np.stack(arrays)
    # Whole numbers in one sample and fractions in the next would otherwise widen to float64.
    if batch.dtype == np.float64 and all(array.dtype != np.float64 for array in arrays):
        return batch.astype(np.float32)
    return batch


def _as_array(value: Any, origin: str) -> NDArray[Any]:
    fix = "Give an array, or a dict of arrays by input name; preprocess= and collate= can make them."
    if isinstance(value, bytes | os.PathLike):
        # numpy's own type for bytes would drop the zeros at a file's end.
        return np.array(os.fspath(value), object)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin} is not an array ({error}). {fix}") from None
    if array.dtype.hasobject and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f"{origin} is a {type(value).__name__}, and not made of numbers or text. {fix}")
    leaf = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if type(leaf) in (int, float) and array.dtype.kind in "if":
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
    return array.copy()
