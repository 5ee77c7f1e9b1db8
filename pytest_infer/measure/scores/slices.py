"""Sorts samples into the slices of `accuracy(by=)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_infer.errors import InputError, suggest
from pytest_infer.measure.scores.per_sample import SLICES, SampleValues
from pytest_infer.measure.scores.predictions import plain, shown
from pytest_infer.storage.text import composed, fold

Key = str | Callable[[dict[str, Any]], Any]
MAX_SLICES = 1000
_MAX_CHARACTERS = 80


def keys_of(by: Key | Sequence[Key] | None) -> list[Key]:
    keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    for key in keys:
        if not (isinstance(key, str) or callable(key)):
            raise InputError(
                f"by= cannot be {shown(key)}. Give a column's name, a key of the meta, a function of the "
                "meta, or a list of those."
            )
    return list(dict.fromkeys(keys))  # type: ignore[arg-type]


class Slices:
    """Takes each sample's meta, and notes which slice the sample is in under each key."""

    def __init__(self, keys: Sequence[Key], columns_of: Callable[[int], Mapping[str, Any]]) -> None:
        """`columns_of` gives the named parts of the sample at an index of the dataset."""
        self._keys, self._columns_of = keys, columns_of
        self._numbers: dict[tuple[int, str], int] = {}
        self._rows: list[list[int]] = []
        self._found: set[str] = set()
        self._known: dict[str, None] = {}

    def add(self, meta: dict[str, Any]) -> None:
        titles = [(at, self._title(key, meta)) for at, key in enumerate(self._keys)]
        self._rows.append([self._numbers.setdefault(title, len(self._numbers)) for title in titles])
        if len(self._numbers) > MAX_SLICES:
            raise InputError(
                f"by= gives over {MAX_SLICES} slices, such as {titles[-1][1]}. Give it a function that puts "
                "the values into fewer groups."
            )

    def table(self) -> SampleValues | None:
        """A column for each key, with the number of each sample's slice."""
        for key in self._keys:
            if isinstance(key, str) and key not in self._found:
                raise InputError(
                    f"by= names {key!r}, which is no column and no key of the meta. "
                    f"{suggest(key, self._known)}"
                )
        names = [title for _, title in self._numbers]
        return SampleValues.of(SLICES, *np.transpose(self._rows), names=names) if self._keys else None

    def _title(self, key: Key, meta: dict[str, Any]) -> str:
        name = key if isinstance(key, str) else getattr(key, "__name__", "")
        value = plain(self._cell(key, meta) if isinstance(key, str) else key(dict(meta)))
        if isinstance(value, np.ndarray | Mapping | list | set):
            raise InputError(
                f"by= gives {shown(value)} for sample {meta['id']}. A slice is one name or number: give "
                "by= a function that returns one, or a list of functions for slices that overlap."
            )
        if isinstance(value, float) and value % 1 == 0:
            value = int(value)
        text = repr(composed(value.strip())) if isinstance(value, str) else str(value)
        return f"{name}={text}"[:_MAX_CHARACTERS] if name and name != "<lambda>" else text[:_MAX_CHARACTERS]

    def _cell(self, key: str, meta: Mapping[str, Any]) -> Any:
        """A sample that lacks the key is in the slice None."""
        for cells in self._holders(meta):
            names = [key] if key in cells else [name for name in cells if fold(str(name)) == fold(key)]
            if names:
                self._found.add(key)
                return cells[names[0]]
            self._known |= dict.fromkeys(map(str, cells))
        return None

    def _holders(self, meta: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        """Where a name is looked for. A column comes before what every meta has, such as `id` and `size`."""
        if isinstance(row := meta.get("row"), Mapping):
            yield row
        yield meta
        yield self._columns_of(meta["index"])
