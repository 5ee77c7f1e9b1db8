"""Inputs for a model that has no dataset yet, as arrays to try and as the source that makes the same."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Tensor

GUESSES = ((224, 128), (256, 16), (32, 1))
"""An image's side and a sequence's length, in the order to try them."""
_CHANNELS = 3
_STARTS_AT_ZERO = re.compile(r"type|segment|position", re.IGNORECASE)


@dataclass(frozen=True)
class MadeUp:
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None stands for the batch size."""
    fill: Literal["random", "pixels", "ones", "zeros", "text"]
    sized: bool
    """True if the model leaves open an axis beside the batch."""

    def array(self, batch: int, rng: np.random.Generator) -> NDArray[Any]:
        shape = tuple(batch if size is None else size for size in self.shape)
        if self.fill == "random":
            return np.asarray(rng.random(shape), self.dtype)
        if self.fill == "pixels":
            return rng.integers(0, 256, shape).astype(self.dtype)
        return np.full(shape, {"ones": 1, "zeros": 0, "text": "text"}[self.fill], self.dtype)

    def source(self) -> str:
        sizes = ["batch" if size is None else str(size) for size in self.shape]
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        dtype = self.dtype if self.dtype in ("bool", "object") else f"np.{self.dtype}"
        return {
            "random": f"rng.random({shape}).astype({dtype})",
            "pixels": f"rng.integers(0, 256, {shape}).astype({dtype})",
            "text": f'np.full({shape}, "text", object)',
        }.get(self.fill, f"np.{self.fill}({shape}, {dtype})")


def make_up(
    tensors: Sequence[Tensor], given: Mapping[str, Sequence[int]], side: int, length: int
) -> tuple[MadeUp, ...]:
    """`given` has the shape of one sample, for the inputs that the user sized."""
    # Axes of one name are of one size, so sizing the ids sizes their mask.
    named = {
        axis: size
        for tensor in tensors
        for axis, size in zip((tensor.shape or ())[1:], given.get(tensor.name, ()), strict=False)
        if isinstance(axis, str)
    }
    return tuple(_made_up(tensor, given.get(tensor.name), named, side, length) for tensor in tensors)


def _made_up(
    tensor: Tensor, given: Sequence[int] | None, named: dict[str, int], side: int, length: int
) -> MadeUp:
    # ONNX Runtime reports a scalar as of unknown rank, and scalars are by far the more common.
    declared = list(tensor.shape or ())
    shape: list[int | None] = [declared[0] if isinstance(declared[0], int) else None] if declared else []
    if given is not None:
        shape = [*(shape or [None]), *given]
    else:
        for position, axis in enumerate(declared[1:], 1):
            size = axis if isinstance(axis, int) else _guess(declared, position, side, length)
            shape.append(named.setdefault(axis, size) if isinstance(axis, str) else size)
    return MadeUp(
        tensor.name, tensor.dtype, tuple(shape), _fill(tensor, len(shape)), shape[1:] != declared[1:]
    )


def _guess(declared: Sequence[int | str | None], position: int, side: int, length: int) -> int:
    name = str(declared[position]).lower()
    if len(declared) != 4 or "seq" in name:
        return length
    channels_last = declared[3] in (1, 3, 4) or "chan" in str(declared[3]).lower()
    return _CHANNELS if position == (3 if channels_last else 1) else side


def _fill(tensor: Tensor, rank: int) -> Literal["random", "pixels", "ones", "zeros", "text"]:
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "OSU":
        return "text"
    if dtype.kind == "f":
        return "random" if rank else "ones"
    if tensor.dtype in ("uint8", "int8") and rank > 2:
        return "pixels"
    # 1 is in every vocabulary, keeps a mask open and divides safely.
    return "zeros" if _STARTS_AT_ZERO.search(tensor.name) else "ones"
