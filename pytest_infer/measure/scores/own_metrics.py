"""The user's own metrics, which are callables that take all the predictions and all the labels."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain

OwnMetric = Callable[[list[Any], list[Any]], Any]
_WHOLE_LIMIT = 2**31


class OwnMetrics:
    """Holds one pass's predictions and labels, and can score another pass's predictions on those labels."""

    def __init__(self, callables: Sequence[OwnMetric]) -> None:
        self.callables = callables
        self.predictions: list[Any] = []
        self.labels: list[Any] = []
        self.by_name: dict[str, OwnMetric] = {}
        """The callable behind each score, once `values` has run."""
        self._type: type | None = None

    def values(self) -> Iterator[tuple[str, Any]]:
        for metric in self.callables:
            for name, value in _called(metric, self.predictions, self.labels).items():
                self.by_name[name] = metric
                yield name, value

    def per_sample(self, label_offset: int) -> SampleValues | None:
        """The predictions, if each is one number or a class. A class's name is kept as a checksum."""
        predictions = list(map(plain, self.predictions))
        kind, *others = set(map(type, predictions)) or {object}
        if others or kind not in (bool, int, float, str):
            return None
        if kind is str:
            names = self._names()
            if not all(names.get(_code(each)) == each for each in predictions):
                return None
            predictions = list(map(_code, predictions))
        if kind is int and max(map(abs, predictions)) >= _WHOLE_LIMIT:
            return None
        self._type = kind
        # A sample's hash leaves out the offset, and predictions suit only labels with the same one.
        return SampleValues.of(f"predictions:{kind.__name__}:{label_offset}", predictions)

    def value_of(self, name: str, rows: SampleValues, positions: Sequence[int]) -> float | None:
        """One score of rows such as `per_sample` gives, against the labels at these positions."""
        assert self._type
        decode = self._names().__getitem__ if self._type is str else self._type
        try:
            predictions = list(map(decode, rows.table[:, 0].tolist()))
            labels = [self.labels[position] for position in positions]
            value = float(_called(self.by_name[name], predictions, labels)[name])
        except Exception:  # The user's code may fail in any way on only some of the samples.
            return None
        return value if math.isfinite(value) else None

    def _names(self) -> dict[int, str]:
        return {_code(label): label for label in map(plain, self.labels) if isinstance(label, str)}


def _code(name: str) -> int:
    return zlib.crc32(name.encode("utf-8", "surrogatepass")) % _WHOLE_LIMIT


def _called(metric: Callable[..., Any], predictions: list[Any], labels: list[Any]) -> Mapping[str, Any]:
    value = metric(list(predictions), list(labels))
    if isinstance(value, Mapping):
        return value
    name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
    if not name.isidentifier():
        raise InputError("A lambda has no name for its metric. Use def, or return {name: value}.")
    return {name: value}
