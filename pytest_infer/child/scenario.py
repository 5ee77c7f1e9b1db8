"""What a timing loop is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.abilities import SupportsBind, has
from pytest_infer.backends.protocol import Arrays, Engine

Call = Callable[[], object]


class Series(TypedDict):
    """What one run of a scenario observed, by name."""

    latencies_ns: NDArray[np.int64]
    """The time of each call or query."""
    wall_s: float
    """The wall clock of them all. Queries may overlap or leave gaps, so it need not be their sum."""


class Scenario(Protocol):
    """A timing loop in the engine's process, such as one call after another, or a server under load."""

    def run(self, seconds: float) -> Series:
        """Makes calls for about this long, and at least one."""


def bound_calls(engine: Engine, batches: Sequence[Arrays]) -> list[Call]:
    """For each batch, the cheapest callable that runs it once."""
    if has(engine, SupportsBind):
        return [engine.bind(inputs) for inputs in batches]
    return [partial(engine.run, inputs) for inputs in batches]
