"""What timing one pair of loads gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pytest_infer.measure.timing import Latencies

WHOLE = "whole"
"""The series of whole calls or whole requests, which every workload has."""
# In normal data, this turns the median distance from the median into a standard deviation.
_MAD_TO_DEVIATION = 1.4826
_ROBUST_COUNT = 5


@dataclass(frozen=True)
class Pair:
    """One load of each side, timed in turns. Loads differ in speed, so this is the unit of evidence."""

    log_ratio: float
    """The log of the candidate's typical call over the other side's."""
    error: float = 0.0
    """The standard error that the noise of the calls gives that log. It leaves out the loads' own bias."""
    turns: Sequence[tuple[Latencies, Latencies]] = field(default=(), repr=False)
    """The candidate's calls and the other side's, in ns, for each round of turns."""
    elapsed_s: float = 0.0
    """How long this pair and those before it took, with their loads."""
    out_of_time: bool = False
    """True if another pair would not end within the time allowed."""
    steady: bool = False
    """True for long calls of a model file on one core, whose loads differ least."""
    other_ms: float | None = None
    """The other side's time that the ratio is of. None where that is modelled, and not measured."""


def middle_mean(values: ArrayLike) -> float:
    """The mean of the middle half."""
    ordered = np.sort(values, axis=None)
    return float(ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean())


def deviation(values: ArrayLike) -> float:
    """A standard deviation that a few wild values do not move, where there are enough to tell them."""
    values = np.ravel(values)
    if len(values) < _ROBUST_COUNT:
        return math.sqrt(values.var(ddof=1)) if len(values) > 1 else 0.0
    return _MAD_TO_DEVIATION * float(np.median(np.abs(values - np.median(values))))
