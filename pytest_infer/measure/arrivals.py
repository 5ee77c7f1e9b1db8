"""Random arrivals, and the queue that they would make before one worker."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
_DRAWS, _LONG_RUN = 400, 200_000
_LOADS = (0.3, 0.5, 0.7, 0.8, 0.9)
_MOST_TO_CHOOSE = 20_000


def random_arrivals(count: int, seed: int) -> Times:
    """The times of a Poisson process of rate 1, given that it has exactly that rate over its length."""
    gaps = np.random.default_rng(seed).exponential(size=count)
    return np.asarray(np.cumsum(gaps / gaps.mean()))


def waits(arrivals: Times, service: float) -> Times:
    """How long each query would wait for a worker that takes `service` for each, by Lindley's recursion."""
    slack = arrivals - service * np.arange(len(arrivals))
    return np.asarray(np.maximum.accumulate(slack) - slack)


@lru_cache(maxsize=4)
def typical_arrivals(count: int, percent: float) -> Times:
    """Random arrivals whose queue has about the same percentile as that of a far longer run.

    The tail of a short run rests on its one or two worst bursts, so an arbitrary draw would move a capacity
    by a fifth.
    """

    def tails(arrivals: Times) -> Times:
        return np.log([1 + np.percentile(waits(arrivals, load), percent) / load for load in _LOADS])

    if count > _MOST_TO_CHOOSE:
        return random_arrivals(count, 0)
    usual = tails(random_arrivals(_LONG_RUN, 0))
    draws = (random_arrivals(count, seed) for seed in range(_DRAWS))
    return min(draws, key=lambda arrivals: float(np.abs(tails(arrivals) - usual).max()))
