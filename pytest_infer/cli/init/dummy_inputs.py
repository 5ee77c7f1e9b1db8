"""Guesses shapes and values that suit a model's inputs, for a first test that has no dataset."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import numpy as np

from pytest_infer.backends.protocol import Tensor
from pytest_infer.engine.dummy_inputs import DummyInput, Fill
from pytest_infer.models.batch_axes import Axis

GUESSES = ((224, 128), (256, 16), (32, 1), (512, 512))
"""An image's side and a sequence's length, in the order to try them."""
_CHANNELS = 3
_MAX_SETTINGS = 4
_SAMPLE_RATE_HZ = 16_000
_STARTS_AT_ZERO = re.compile(r"type|segment|position|past|use_cache|offset", re.IGNORECASE)
_LENGTH = re.compile(
    r"(?i)(?<![a-z])(seq)?len(gth)?s?(?![a-z])|(n|num)_(frames|tokens|samples)|(?-i:[a-z]Len)"
)
_SAMPLE_RATE = re.compile(r"(?i)sr|(sampl(e|ing)_?)?rate")
_EMPTY_CACHE = re.compile(r"(?i)past\w*")

_Declared = Sequence[int | str | None]


@dataclass(frozen=True)
class GuessedInput(DummyInput):
    """A dummy input whose open sizes were guessed. `source` gives the code that generates it in a test."""

    sized: bool = False
    """True if the model has a dynamic axis other than the batch."""
    batch_axis: Axis = 0
    length_of: str | None = None
    """The input whose length this one holds."""

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)

    def source(self) -> str:
        sizes = ["batch" if size is None else str(size) for size in self.shape]
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        dtype = self.dtype if self.dtype in ("bool", "object") else f"np.{self.dtype}"
        return {
            "random": f"rng.random({shape}).astype({dtype})",
            "pixels": f"rng.integers(0, 256, {shape}).astype({dtype})",
            "text": f'np.full({shape}, "text", object)',
            "value": f"np.full({shape}, {self.value}, {dtype})",
        }.get(self.fill, f"np.{self.fill}({shape}, {dtype})")


def guess_inputs(
    tensors: Sequence[Tensor],
    axes: Mapping[str, Axis],
    given: Mapping[str, Sequence[int]],
    side: int,
    length: int,
) -> tuple[GuessedInput, ...]:
    """`given` has the shape of one sample, for the inputs that the user sized."""
    # Axes with the same name have the same size, so a size for the token ids also applies to their mask.
    named = {
        axis: size
        for tensor in tensors
        for axis, size in zip(
            _without(tensor.shape or (), axes[tensor.name]), given.get(tensor.name, ()), strict=False
        )
        if isinstance(axis, str)
    }
    guessed = [
        _guess_input(each, axes[each.name], given.get(each.name), named, side, length) for each in tensors
    ]
    sequences = [
        (each, tensor) for each, tensor in zip(guessed, tensors, strict=True) if not _is_length(each)
    ]
    return tuple(_with_length(each, sequences) if _is_length(each) else each for each in guessed)


def _without(shape: _Declared, batch_axis: Axis) -> list[int | str | None]:
    return [size for axis, size in enumerate(shape) if axis != batch_axis]


def _guess_input(
    tensor: Tensor,
    batch_axis: Axis,
    given: Sequence[int] | None,
    named: dict[str, int],
    side: int,
    length: int,
) -> GuessedInput:
    # ONNX Runtime reports a scalar's rank as unknown. Scalars are far more common, so assume one.
    declared = list(tensor.shape or ())
    batch_axis = batch_axis if declared or given else None
    sample = _without(declared, batch_axis)
    shape: list[int | None] = list(given or ())
    if given is None:
        for position, axis in enumerate(sample):
            size = axis if isinstance(axis, int) else _guess_size(sample, position, side, length)
            shape.append(named.setdefault(axis, size) if isinstance(axis, str) else size)
    elif len(shape) + 1 == len(sample) and isinstance(sample[0], int):
        shape.insert(0, sample[0])
    sized = shape != sample
    if batch_axis is not None:
        fixed = declared[batch_axis] if declared else None
        shape.insert(batch_axis, fixed if isinstance(fixed, int) else None)
    guessed = GuessedInput(
        tensor.name, tensor.dtype, tuple(shape), _fill(tensor, shape), 0, sized, batch_axis
    )
    if np.dtype(tensor.dtype).kind == "i" and len(shape) < 2 and _SAMPLE_RATE.fullmatch(tensor.name):
        return replace(guessed, fill="value", value=_SAMPLE_RATE_HZ)
    return guessed


def _guess_size(sample: _Declared, position: int, side: int, length: int) -> int:
    name = str(sample[position]).lower()
    if _EMPTY_CACHE.fullmatch(name):
        return 0
    if len(sample) != 3 or "seq" in name:
        return side if name in ("height", "width") else length
    channels_last = sample[2] in (1, 3, 4) or "chan" in str(sample[2]).lower()
    return _CHANNELS if position == (2 if channels_last else 0) else side


def _fill(tensor: Tensor, shape: Sequence[int | None]) -> Fill:
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "OSU":
        return "text"
    if dtype.kind == "f":
        # A few numbers by themselves are settings, such as a speed, and a random one would change the work.
        are_settings = len(shape) < 2 and all(size and size <= _MAX_SETTINGS for size in shape)
        return "ones" if are_settings or (len(shape) < 2 and _LENGTH.search(tensor.name)) else "random"
    if tensor.dtype in ("uint8", "int8") and len(shape) > 2:
        return "pixels"
    # Ones are safe: 1 is a token in every vocabulary, masks nothing out, and can be divided by.
    return "zeros" if _STARTS_AT_ZERO.search(tensor.name) and "mask" not in tensor.name.lower() else "ones"


def _is_length(guessed: GuessedInput) -> bool:
    is_count = guessed.fill == "ones" and np.dtype(guessed.dtype).kind in "iu"
    return is_count and set(guessed.sample_shape) <= {1} and bool(_LENGTH.search(guessed.name))


def _with_length(length: GuessedInput, inputs: Sequence[tuple[GuessedInput, Tensor]]) -> GuessedInput:
    """Fills it with the length of the input whose name is most like its own."""
    sequences = [pair for pair in inputs if any(pair[0].sample_shape)]
    if not sequences:
        return length
    sequence, tensor = max(sequences, key=lambda pair: (_likeness(pair[0].name, length.name), pair[0].sized))
    declared = _without(tensor.shape or sequence.shape, sequence.batch_axis)
    sizes = list(zip(sequence.sample_shape, declared, strict=False))
    dynamic = [size or 0 for size, stated in sizes if not isinstance(stated, int)]
    value = max(dynamic or [size or 0 for size, _ in sizes])
    return replace(length, fill="value", value=value, length_of=sequence.name)


def _likeness(name: str, other: str) -> int:
    """The count of letters that both names start with."""
    first = SequenceMatcher(None, name, other).get_matching_blocks()[0]
    return first.size if first.a == first.b == 0 else 0
