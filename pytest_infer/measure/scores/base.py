"""What every family of named metrics provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pytest_infer.measure.scores.answers import AnswerLog
from pytest_infer.measure.scores.own_metrics import OwnMetrics
from pytest_infer.measure.scores.per_sample import SampleValues


@dataclass
class Scores:
    """What a pass over a labelled dataset gives."""

    values: dict[str, Any] = field(default_factory=dict)
    better: dict[str, str] = field(default_factory=dict)
    """The directions of the named metrics. Those of callables are the user's to say."""
    per_sample: dict[str, SampleValues] = field(default_factory=dict)
    """For each named metric, and for the worst class of a callable's classifier."""
    log: AnswerLog = field(default_factory=AnswerLog)
    answers: SampleValues | None = None
    """Each sample's answer, if those are classes or numbers."""
    slices: SampleValues | None = None
    worst_of: dict[str, str] = field(default_factory=dict)
    """For `worst_class` and each `worst_slice_` score, the score that it is taken from."""
    own: OwnMetrics = field(default_factory=lambda: OwnMetrics(()))
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, rows: SampleValues) -> None:
        value = rows.value()
        self.values[name], self.per_sample[name] = math.nan if value is None else value, rows


class Tally(ABC):
    """The running totals behind some of the metrics in `offers`."""

    offers: ClassVar[tuple[str, ...]]
    takes_classes: ClassVar[bool] = False
    """True if each label is one class, which a one-hot row may stand for."""
    class_names: Mapping[int, str] = {}
    """What the dataset calls the classes that its labels number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @classmethod
    def gives(cls, name: str) -> bool:
        return name in cls.offers

    def add_sample(self, prediction: Any, label: Any, meta: Mapping[str, Any]) -> None:
        """As `add`, for a family that also needs the sample's meta."""
        self.add(prediction, label)

    def close(self) -> None:  # noqa: B027 - Most hold nothing open.
        """Releases any file."""

    @abstractmethod
    def add(self, prediction: Any, label: Any) -> None:
        """Takes one sample, and keeps no reference to either argument."""

    @abstractmethod
    def finish(self, scores: Scores) -> None:
        """Adds a value for each of `names`."""
