"""Datasets whose samples are the rows of arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pytest_infer.datasets.collate import Inputs
from pytest_infer.datasets.fingerprint import digest
from pytest_infer.datasets.sources.base import RawSample, Source
from pytest_infer.errors import InputError

_HASH_BLOCK_BYTES = 4 << 20
_TEXT_BLOCK_ROWS = 256


class ArrayReader(Protocol):
    """Gives the rows of one array by position, from memory or from a file."""

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> NDArray[Any]:
        """A copy of these rows."""

    def close(self) -> None: ...


class MemoryReader:
    """An ArrayReader for an array that is in memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def take(self, indices: Sequence[int]) -> NDArray[Any]:
        return self._array[np.asarray(indices, np.intp)]

    def close(self) -> None:
        pass


class ArraySource(Source):
    """The samples of `from_arrays` and `from_npz`. With `named`, each sample is a dict by input name."""

    def __init__(
        self, name: str, inputs: dict[str, ArrayReader], labels: ArrayReader | None, *, named: bool
    ) -> None:
        self.name, self.labelled = name, labels is not None
        self._inputs, self._labels, self._named = inputs, labels, named
        if not inputs:
            raise InputError(f"{name} has no input arrays. Add an array with one row a sample.")
        lengths = {key or "inputs": len(column) for key, column in inputs.items()}
        self._length = next(iter(lengths.values()))
        if labels is not None:
            lengths["labels"] = len(labels)
        if any(length != self._length for length in lengths.values()):
            found = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise InputError(f"{name}: the lengths differ: {found}. Give each array one row a sample.")

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> RawSample:
        rows = {key: column.take([index])[0] for key, column in self._inputs.items()}
        return RawSample(rows if self._named else next(iter(rows.values())), self.labels([index])[0])

    def sizes(self, indices: Sequence[int]) -> list[int]:
        first = [column.take(indices[:1]) for column in self._inputs.values()]
        if any(each.dtype.kind in "OSU" for each in first):
            return super().sizes(indices)
        return [sum(each.size for each in first)] * len(indices)

    def take(self, indices: Sequence[int]) -> Inputs | None:
        """A whole batch at once, or None if the samples are objects that need converting."""
        arrays = {key: column.take(indices) for key, column in self._inputs.items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            return None
        return arrays if self._named else next(iter(arrays.values()))

    def labels(self, indices: Sequence[int]) -> list[Any]:
        if self._labels is None:
            return [None] * len(indices)
        labels = self._labels.take(indices)
        return list(labels.tolist() if labels.ndim == 1 else labels)

    def digest(self, indices: Sequence[int]) -> bytes:
        """Hashes these samples in blocks, which is far quicker than hashing tiny samples one by one."""
        columns = [self._inputs[key] for key in sorted(self._inputs)]
        hasher = hashlib.sha256(digest([len(indices), sorted(self._inputs) if self._named else None]))
        for column in columns if self._labels is None else [*columns, self._labels]:
            first = column.take(indices[:1])
            hasher.update(digest(first.shape))
            step = max(1, _HASH_BLOCK_BYTES // max(1, first.nbytes))
            for start in range(0, len(indices), step):
                block = column.take(indices[start : start + step])
                if column is self._labels and block.dtype.kind in "iu":
                    block = block.astype("<i8")
                hasher.update(b"".join(map(digest, block)) if block.dtype.hasobject else block.tobytes())
        return hasher.digest()

    def row_digests(self, indices: Sequence[int], of_object: Callable[[Any], bytes]) -> Iterator[bytes]:
        """Hashes each of these samples by itself. `of_object` hashes a cell that is not made of numbers."""
        columns = [self._inputs[key] for key in sorted(self._inputs)]
        columns += [] if self._labels is None else [self._labels]
        row_bytes = sum(column.take(indices[:1]).nbytes for column in columns)
        step = max(1, _HASH_BLOCK_BYTES // max(1, row_bytes))
        for start in range(0, len(indices), step):
            cells = []
            for column in columns:
                block = column.take(indices[start : start + step])
                # A label is the same in a list as in an array of any width, and so is a text.
                if block.dtype.kind in "OSU" or (column is self._labels and block.ndim == 1):
                    cells.append(list(map(of_object, block.tolist())))
                else:
                    cells.append([row.tobytes() for row in block])
            yield from (hashlib.sha256(b"".join(row)).digest() for row in zip(*cells, strict=True))

    def non_numbers(self, indices: Sequence[int]) -> Iterator[Any]:
        """The texts and objects among these samples and their labels. Only they can name a file."""
        for column in (*self._inputs.values(), self._labels):
            if column is not None and column.take(indices[:1]).dtype.kind in "OU":
                for start in range(0, len(indices), _TEXT_BLOCK_ROWS):
                    items = column.take(indices[start : start + _TEXT_BLOCK_ROWS]).ravel().tolist()
                    yield from (
                        x for x in items if not (isinstance(x, np.ndarray) and x.dtype.kind in "biuf")
                    )

    def orders(self, raw: RawSample, *, preprocessed: bool, collated: bool) -> list[list[str]]:
        return []

    def close(self) -> None:
        for column in (*self._inputs.values(), self._labels):
            if column is not None:
                column.close()


def open_arrays(inputs: Any, labels: Any) -> ArraySource:
    named = isinstance(inputs, Mapping)
    columns: dict[str, ArrayReader] = (
        {str(key): _column(value, f"inputs[{key!r}]") for key, value in inputs.items()}
        if named
        else {"": _column(inputs, "inputs")}
    )
    return ArraySource("arrays", columns, None if labels is None else _column(labels, "labels"), named=named)


def _column(value: Any, name: str) -> MemoryReader:
    if hasattr(value, "__array__") and (array := np.asarray(value)).ndim:
        return MemoryReader(array)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        # The items are not converted, because they may differ in length or not be arrays.
        return MemoryReader(np.fromiter(value, object, len(value)))
    raise InputError(
        f"Dataset.from_arrays: {name} is a {type(value).__name__} with no axis of samples. "
        "Pass an array or a list, with one row a sample."
    )
