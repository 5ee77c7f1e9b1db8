"""Datasets that wrap any sequence, such as a torch or Hugging Face dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_infer.datasets.sources.base import MOST_SLOW_READS, RawSample, Source
from pytest_infer.errors import InputError, suggest


class SequenceSource(Source):
    """The samples of `from_samples`, which are fetched from the user's sequence by position."""

    def __init__(self, sequence: Any, label: str | None) -> None:
        self.name = type(sequence).__name__
        if hasattr(sequence, "iloc"):
            sequence = sequence.tolist()
        indexable = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
        if not indexable or isinstance(sequence, str | bytes | Mapping):
            raise InputError(
                f"Dataset.from_samples needs a sequence with a length, not a {self.name}. "
                "Pick one split of a dict of splits, and wrap an iterator in list()."
            )
        self._sequence, self._label, self._length = sequence, label, len(sequence)
        # Anything but a plain list may decode a file for each item.
        self.slow = not isinstance(sequence, list | tuple)
        self.most_sized = MOST_SLOW_READS if self.slow else self.most_sized
        # The first item shows whether there are labels. It is kept so that it is not fetched twice.
        self._first = [sequence[0]] if self._length else []
        self.labelled = any(map(self._has_label, self._first))
        if self._first and not self.labelled and label not in (None, "label"):
            keys = self._first[0] if isinstance(self._first[0], Mapping) else ()
            raise InputError(f"The samples have no key {label!r}. {suggest(str(label), map(str, keys))}")

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> RawSample:
        item = self._first.pop() if index == 0 and self._first else self._sequence[index]
        if self._has_label(item) != self.labelled:
            raise InputError(
                f"Only one of samples #0 and #{index} has a label. Label every sample, or pass label=None."
            )
        if isinstance(item, Mapping):
            return RawSample(dict(item), _plain(item[self._label]) if self.labelled else None)
        if self.labelled:
            return RawSample(item[0], _plain(item[1]))
        if isinstance(item, tuple) and len(item) == 1:
            return RawSample(item[0])
        if isinstance(item, tuple) and self._label is not None:
            raise InputError(
                f"Sample #{index} is a tuple of {len(item)}. Give (sample, label) pairs or mappings, "
                "or pass label=None if it holds no label."
            )
        return RawSample(item)

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        if not isinstance(raw.content, Mapping):
            return raw.content, raw.meta
        # A meta is cached with its sample, so it leaves out what is large.
        cells = raw.content.items()
        row = {key: cell for key, cell in cells if isinstance(cell, str | int | float | np.generic | None)}
        return raw.content, {"row": row} | ({"role": row["role"]} if isinstance(row.get("role"), str) else {})

    def default_input(self, sample: Any, index: int) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return {key: value for key, value in sample.items() if key != self._label}

    def _has_label(self, item: Any) -> bool:
        if self._label is None:
            return False
        if isinstance(item, Mapping):
            return self._label in item
        if isinstance(item, list):  # Two numbers in a list are a vector, not a pair.
            return len(item) == 2 and not isinstance(item[0], int | float)
        return isinstance(item, tuple) and len(item) == 2


def _plain(label: Any) -> Any:
    """A tensor with no axes, as torch's TensorDataset gives, becomes its number."""
    is_tensor = getattr(label, "shape", None) == () and not isinstance(label, np.generic)
    return label.item() if is_tensor and hasattr(label, "item") else label
