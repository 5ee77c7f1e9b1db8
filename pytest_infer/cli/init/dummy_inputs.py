"""Guesses shapes and values that suit a model's inputs, for a first test that has no dataset."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_infer.backends.protocol import Tensor
from pytest_infer.engine.dummy_inputs import DummyInput, Fill

GUESSES = ((224, 128), (256, 16), (32, 1))
"""An image's side and a sequence's length, in the order to try them."""
_CHANNELS = 3
_STARTS_AT_ZERO = re.compile(r"type|segment|position", re.IGNORECASE)


@dataclass(frozen=True)
class GuessedInput(DummyInput):
    """A dummy input whose open sizes were guessed. `source` gives the code that generates it in a test."""

    sized: bool = False
    """True if the model has a dynamic axis other than the batch."""

    def source(self) -> str:
        sizes = ["batch" if size is None else str(size) for size in self.shape]
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        dtype = self.dtype if self.dtype in ("bool", "object") else f"np.{self.dtype}"
        return {
            "random": f"rng.random({shape}).astype({dtype})",
            "pixels": f"rng.integers(0, 256, {shape}).astype({dtype})",
            "text": f'np.full({shape}, "text", object)',
        }.get(self.fill, f"np.{self.fill}({shape}, {dtype})")


def guess_inputs(
    tensors: Sequence[Tensor], given: Mapping[str, Sequence[int]], side: int, length: int
) -> tuple[GuessedInput, ...]:
    """`given` has the shape of one sample, for the inputs that the user sized."""
    # Axes with the same name have the same size, so a size for the token ids also applies to their mask.
    named = {
        axis: size
        for tensor in tensors
        for axis, size in zip((tensor.shape or ())[1:], given.get(tensor.name, ()), strict=False)
        if isinstance(axis, str)
    }
    return tuple(_guess_input(tensor, given.get(tensor.name), named, side, length) for tensor in tensors)


def _guess_input(
    tensor: Tensor, given: Sequence[int] | None, named: dict[str, int], side: int, length: int
) -> GuessedInput:
    # ONNX Runtime reports a scalar's rank as unknown. Scalars are far more common, so assume one.
    declared = list(tensor.shape or ())
    shape: list[int | None] = [declared[0] if isinstance(declared[0], int) else None] if declared else []
    if given is not None:
        shape = [*(shape or [None]), *given]
    else:
        for position, axis in enumerate(declared[1:], 1):
            size = axis if isinstance(axis, int) else _guess_size(declared, position, side, length)
            shape.append(named.setdefault(axis, size) if isinstance(axis, str) else size)
    return GuessedInput(
        tensor.name, tensor.dtype, tuple(shape), _fill(tensor, len(shape)), shape[1:] != declared[1:]
    )


def _guess_size(declared: Sequence[int | str | None], position: int, side: int, length: int) -> int:
    name = str(declared[position]).lower()
    if len(declared) != 4 or "seq" in name:
        return length
    channels_last = declared[3] in (1, 3, 4) or "chan" in str(declared[3]).lower()
    return _CHANNELS if position == (3 if channels_last else 1) else side


def _fill(tensor: Tensor, rank: int) -> Fill:
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "OSU":
        return "text"
    if dtype.kind == "f":
        return "random" if rank else "ones"
    if tensor.dtype in ("uint8", "int8") and rank > 2:
        return "pixels"
    # Ones are safe: 1 is a token in every vocabulary, masks nothing out, and can be divided by.
    return "zeros" if _STARTS_AT_ZERO.search(tensor.name) else "ones"
