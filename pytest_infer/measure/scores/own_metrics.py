"""The user's own metrics, which are callables that take all the predictions and all the labels."""

from __future__ import annotations

import inspect
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.formula import Positions, Table
from pytest_infer.measure.scores.formulas import PARTS
from pytest_infer.measure.scores.groups import Group
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain

OwnMetric = Callable[..., Any]
"""Takes the list of predictions and the list of labels, and if it has a third parameter the list of metas."""
_WHOLE_LIMIT = 2**31
_PARTS = 32
_MAX_SINGLE_CALLS = 10_000
_ROUNDING = 1e-6


class OwnMetrics:
    """Holds one pass's predictions and labels, and can score another pass's predictions on those labels."""

    def __init__(self, callables: Sequence[OwnMetric]) -> None:
        self.callables = callables
        self._takes_metas = {id(metric): _takes_metas(metric) for metric in callables}
        self._predictions: list[Any] = []
        self._labels: list[Any] = []
        self._metas: list[Mapping[str, Any]] = []
        self.by_name: dict[str, OwnMetric] = {}
        """The callable behind each score, once `values` has run."""
        self._type: type | None = None
        self._of_some: dict[tuple[int, bytes], Mapping[str, Any]] = {}

    def add(self, prediction: Any, label: Any, meta: Mapping[str, Any]) -> None:
        self._predictions.append(prediction)
        self._labels.append(label)
        if any(self._takes_metas.values()):
            self._metas.append(meta)

    def values(self) -> Iterator[tuple[str, Any]]:
        for metric in self.callables:
            for name, value in self._called(metric, self._predictions, range(len(self._labels))).items():
                self.by_name[name] = metric
                yield name, value

    def value_on(self, name: str, positions: Positions) -> float | None:
        """One score on some of this pass's samples. None if the callable gives none for those."""
        metric, chosen = self.by_name[name], positions.tolist()
        if (key := (id(metric), positions.tobytes())) not in self._of_some:
            self._of_some[key] = self._tried(metric, [self._predictions[at] for at in chosen], chosen)
        return _number(self._of_some[key].get(name))

    def value_of(self, name: str, rows: SampleValues, positions: Sequence[int]) -> float | None:
        """One score of rows such as `per_sample` gives, against the labels at these positions."""
        if rows.traits or self._small_predictions is None or self._type is None:
            return rows.value()
        column = rows.table[:, 0].tolist()
        predictions = list(map(self._names.get if self._type is str else self._type, column))
        return _number(self._tried(self.by_name[name], predictions, positions).get(name))

    def per_sample(self, name: str, value: float, label_offset: int) -> SampleValues | None:
        """The rows of one score: the predictions if those are small, and else the callable's values.

        That is each sample's own value where the score is the mean or the sum of those, and else the values
        of parts of the data.
        """
        if self._small_predictions is not None and self._type:
            # A sample's hash leaves out the offset, and predictions suit only labels with the same one.
            return SampleValues.of(
                f"predictions:{self._type.__name__}:{label_offset}", self._small_predictions
            )
        everywhere = np.arange(len(self._labels))
        singles = self._singles(name)
        totals = {} if singles is None else {"mean": singles.mean(), "sum": singles.sum()}
        for formula, total in totals.items():
            if math.isclose(total, value, rel_tol=_ROUNDING):
                return SampleValues.of(formula, np.asarray(singles))
        if (parts := self._parts(name, everywhere)) is None:
            return None
        # The values of single samples then serve only to name those that lost most.
        return SampleValues.of(PARTS, *_scaled(parts, value).T, *([] if singles is None else [singles]))

    def _singles(self, name: str) -> Table | None:
        """The callable's value of each sample alone, if it has those and they are not too many."""
        values = []
        for position in range(len(self._labels) if len(self._labels) <= _MAX_SINGLE_CALLS else 0):
            if (value := self.value_on(name, np.array([position]))) is None:
                return None
            values.append(value)
        return np.array(values) if values else None

    def parts_by_slice(self, name: str, slices: Sequence[Group]) -> SampleValues:
        """As the parts of `per_sample`, with two columns for each key, so that no part spans two slices."""
        table = np.zeros((len(self._labels), 2 * (1 + max(group.key for group in slices))))
        for group in slices:
            value, parts = self.value_on(name, group.positions), self._parts(name, group.positions)
            if value is not None:
                whole = np.eye(len(group.positions), 1) * [value, 1]
                columns = slice(2 * group.key, 2 * group.key + 2)
                table[group.positions, columns] = whole if parts is None else _scaled(parts, value)
        return SampleValues.of(PARTS, *table.T)

    def _parts(self, name: str, positions: Positions) -> Table | None:
        """A row for each sample. That of a part's first has the part's value times its size, and its size."""
        table = np.zeros((len(positions), 2))
        for first in range(min(_PARTS, len(positions))):
            if (value := self.value_on(name, part := positions[first::_PARTS])) is None:
                return None
            table[first] = value * len(part), len(part)
        return table

    @cached_property
    def _small_predictions(self) -> list[Any] | None:
        """The predictions, if each is one number or a class. A class's name is kept as a checksum."""
        if any(getattr(each, "size", 1) != 1 for each in self._predictions):
            return None
        predictions = list(map(plain, self._predictions))
        kind, *others = set(map(type, predictions)) or {object}
        if others or kind not in (bool, int, float, str):
            return None
        if kind is str:
            if not self._are_classes(predictions):
                return None
            predictions = list(map(_code, predictions))
        if kind is int and max(map(abs, predictions)) >= _WHOLE_LIMIT:
            return None
        self._type = kind
        return predictions

    def _are_classes(self, predictions: Sequence[str]) -> bool:
        # Transcripts are no classes even where all are right, or a first error would change the formula.
        repeat = 2 * len(self._names) <= len(predictions)
        return repeat and all(self._names.get(_code(each)) == each for each in predictions)

    @cached_property
    def _names(self) -> dict[int, str]:
        return {_code(label): label for label in map(plain, self._labels) if isinstance(label, str)}

    def _tried(
        self, metric: OwnMetric, predictions: list[Any], positions: Sequence[int]
    ) -> Mapping[str, Any]:
        """Calls a metric on samples that the user did not choose, where it may warn or fail in any way."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return self._called(metric, predictions, positions)
        except Exception:
            return {}

    def _called(
        self, metric: OwnMetric, predictions: list[Any], positions: Sequence[int]
    ) -> Mapping[str, Any]:
        lists = [self._labels, self._metas] if self._takes_metas[id(metric)] else [self._labels]
        value = metric(list(predictions), *([each[at] for at in positions] for each in lists))
        if isinstance(value, Mapping):
            return value
        name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
        if not name.isidentifier():
            raise InputError("A lambda has no name for its metric. Use def, or return {name: value}.")
        return {name: value}


def _takes_metas(metric: OwnMetric) -> bool:
    """True if its third parameter has no default, or is named for the meta."""
    try:
        parameters = inspect.signature(metric).parameters.values()
    except (TypeError, ValueError):
        return False
    by_position = [
        each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return any(each.default is each.empty or each.name in ("meta", "metas") for each in by_position[2:3])


def _scaled(parts: Table, value: float) -> Table:
    """Parts whose mean is the value of the whole, which it is not for a count or a pooled ratio."""
    totals, sizes = parts.T
    mean = totals.sum() / sizes.sum()
    return np.column_stack(
        [totals * value / mean if value * mean > 0 else totals + (value - mean) * sizes, sizes]
    )


def _number(value: Any) -> float | None:
    try:
        number = float(plain(value))
    except (TypeError, ValueError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _code(name: str) -> int:
    return zlib.crc32(name.encode("utf-8", "surrogatepass")) % _WHOLE_LIMIT
