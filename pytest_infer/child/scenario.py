"""What a timing loop is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypedDict

import numpy as np

if TYPE_CHECKING:
    # JetPack 5 has numpy 1.17, which lacks this module.
    from numpy.typing import NDArray


class Series(TypedDict):
    """What one run of a scenario observed, by name."""

    latencies_ns: NDArray[np.int64]
    """The time of each call or query."""
    wall_s: float
    """The wall clock of them all. Queries may overlap or leave gaps, so it need not be their sum."""


class WatchedSeries(Series):
    """What the calls of a loop that watches for other processes gave."""

    net_ns: NDArray[np.int64]
    """The time of each call, less its waits for other processes."""


class Scenario(Protocol):
    """A timing loop in the engine's process, such as one call after another, or a server under load."""

    def run(self, seconds: float) -> Series:
        """Makes calls for about this long, and at least one."""
