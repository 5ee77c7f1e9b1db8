"""Chooses the samples that stand for a dataset in a timing, whatever order the dataset has them in.

The samples are shuffled into batches, and the batches are sorted by the size of their raw samples. They are
then taken at the median, the quartiles, the eighths and so on, so the first few are already like the whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_DEPTH = 4


@dataclass(frozen=True)
class TimingOrder:
    """Get one from `Samples.timing_order`."""

    batches: Sequence[Sequence[int]]
    """The indices of each batch's samples, from the smallest batch to the largest."""

    @classmethod
    def of(cls, shuffled: Sequence[int], sizes: Mapping[int, int], batch: int) -> TimingOrder:
        # The last batch is filled from the first, so that no sample is left out.
        filled = [*shuffled, *shuffled[: -len(shuffled) % batch if len(shuffled) > batch else 0]]
        batches = [filled[start : start + batch] for start in range(0, len(filled), batch)]
        return cls(sorted(batches, key=lambda each: max(map(sizes.__getitem__, each))))

    def first(self, count: int) -> list[Sequence[int]]:
        return [self.batches[rank] for rank in itertools.islice(spread(len(self.batches)), count)]


def spread(count: int) -> Iterator[int]:
    """Each rank below `count` once: the middle one, then those in the middle of each half, and so on."""
    seen: set[int] = set()
    for step in itertools.count(1):
        if len(seen) == count:
            return
        # The bits of 1, 2, 3 and so on, read backwards as a fraction, halve the gaps again and again.
        if (rank := int(f"{step:032b}"[::-1], 2) * count >> 32) not in seen:
            seen.add(rank)
            yield rank


def raw_size(value: Any, depth: int = 0) -> int:
    """About how many numbers or characters a raw sample has."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(size := getattr(value, "shape", None) or getattr(value, "size", None), tuple):
        is_text = getattr(value, "dtype", None) == np.dtype(object)
        return sum(map(raw_size, value.flat)) if is_text else int(np.prod(size))
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(parts, list | tuple) and parts and depth < _MAX_DEPTH:
        is_flat = parts is value and isinstance(parts[0], int | float)
        return len(parts) if is_flat else sum(raw_size(each, depth + 1) for each in parts)
    return len(value) if isinstance(value, Sized) and not hasattr(value, "shape") else 1
