"""Generates inputs for a model that has no dataset."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays

Fill = Literal["random", "pixels", "ones", "zeros", "text", "value"]


@dataclass(frozen=True)
class DummyInput:
    """How to generate the values of one input. `generate` makes the arrays."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None stands for the batch size."""
    fill: Fill = "random"
    value: int = 0
    """What the fill "value" repeats."""


def generate(inputs: Iterable[DummyInput], batch: int) -> Arrays:
    """The same arrays on every call, so that timings stay comparable with a saved baseline's."""
    rng = np.random.default_rng(0)
    return {each.name: _array(each, batch, rng) for each in inputs}


def _array(dummy: DummyInput, batch: int, rng: np.random.Generator) -> NDArray[Any]:
    shape = tuple(batch if size is None else size for size in dummy.shape)
    if dummy.fill == "random":
        return np.asarray(rng.random(shape), dummy.dtype)
    if dummy.fill == "pixels":
        return rng.integers(0, 256, shape).astype(dummy.dtype)
    return np.full(
        shape, {"ones": 1, "zeros": 0, "text": "text", "value": dummy.value}[dummy.fill], dummy.dtype
    )
