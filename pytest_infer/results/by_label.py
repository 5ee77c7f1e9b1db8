"""All the measurements of one case."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pytest_infer.results.measurement import Measurement, RawTimings, Score, Scores, Timings


@dataclass(frozen=True)
class Measurements:
    """A case's measurements, one for each operation and label. A change gives a new collection."""

    items: Sequence[Measurement] = ()

    def __iter__(self) -> Iterator[Measurement]:
        return iter(self.items)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Every value, by its name with its label."""
        return {each.name(name): value for each in self for name, value in each.metrics.items()}

    @cached_property
    def scores(self) -> dict[str, Score]:
        """Every score, by its name with its label."""
        scored = (each for each in self if isinstance(each, Scores))
        return {each.name(name): score for each in scored for name, score in each.scores.items()}

    @cached_property
    def timings(self) -> dict[str, Timings]:
        """By label."""
        return {each.label: each for each in self if isinstance(each, Timings)}

    def holder_of(self, metric: str) -> Measurement | None:
        """The measurement that has this metric."""
        return next((each for each in self if metric in map(each.name, each.metrics)), None)

    def plus(self, new: Measurement) -> Measurements:
        """These and a further measurement, which joins an earlier one of its operation, label and method."""
        new = replace(new, notes=())
        if isinstance(new, Timings):
            new = replace(new, raw=RawTimings())
        names = {new.name(name) for name in new.metrics}
        items = [
            _joined(each, new) if _identity(each) == _identity(new) else _without(each, names)
            for each in self
        ]
        if _identity(new) not in map(_identity, self):
            items.append(new)
        return Measurements(tuple(filter(_holds_anything, items)))

    def without(self, names: Collection[str]) -> Measurements:
        """These, less the metrics with these names."""
        return Measurements(tuple(filter(_holds_anything, (_without(each, names) for each in self))))

    def with_score(self, name: str, **changes: Any) -> Measurements:
        """These, with other values in some fields of one score."""
        holder = self.holder_of(name)
        assert isinstance(holder, Scores)
        score = replace(self.scores[name], **changes)
        return self.plus(replace(holder, scores={name.removeprefix(holder.prefix): score}))

    def with_timings(self, new: Timings) -> Measurements:
        """These, with other timings in the place of those under the same label."""
        if (old := self.timings.get(new.label)) is None:
            return self.plus(new)
        return Measurements(tuple(new if each is old else each for each in self))

    def without_timings(self, labels: Collection[str]) -> Measurements:
        kept = (each for each in self if not (isinstance(each, Timings) and each.label in labels))
        return Measurements(tuple(kept))


def _identity(measured: Measurement) -> object:
    return type(measured), measured.operation, measured.label, measured.method


def _joined(old: Measurement, new: Measurement) -> Measurement:
    metrics = {**old.metrics, **new.metrics}
    if isinstance(old, Scores) and isinstance(new, Scores):
        scores, differences = {**old.scores, **new.scores}, {**old.differences, **new.differences}
        return replace(new, metrics=metrics, scores=scores, differences=differences)
    # A further log may add a metric to timings, and say nothing of their conditions.
    if isinstance(new, Timings) and new.timed_on is None and not new.quantiles_ms:
        return replace(old, metrics=metrics)
    return replace(new, metrics=metrics)


def _without(measured: Measurement, names: Collection[str]) -> Measurement:
    metrics = {name: value for name, value in measured.metrics.items() if measured.name(name) not in names}
    if len(metrics) == len(measured.metrics):
        return measured
    if isinstance(measured, Scores):
        scores = {name: score for name, score in measured.scores.items() if name in metrics}
        return replace(measured, metrics=metrics, scores=scores)
    return replace(measured, metrics=metrics)


def _holds_anything(measured: Measurement) -> bool:
    return bool(
        measured.metrics
        or (isinstance(measured, Scores) and measured.differences)
        or (isinstance(measured, Timings) and (measured.quantiles_ms or measured.timed_on))
    )
