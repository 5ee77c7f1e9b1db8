"""What timing calls and timing generations have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure.timing import Latencies, percentile
from pytest_infer.results.measurement import Timings


@dataclass(frozen=True)
class Goal:
    """What a test's limits ask of a timing, beyond its least duration. By default, nothing."""

    percentiles: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """Further metrics, such as `ttft_p90_ms`, each with its series and its percent."""
    shortfall: Callable[[Timings], float] = lambda measured: 0.0
    """How many more calls are wanted, as a share of those that were made."""

    def metrics(self, series_ns: Mapping[str, Latencies]) -> dict[str, float]:
        return {
            name: percentile(series_ns[series], percent) / 1e6
            for name, (series, percent) in self.percentiles.items()
            if series in series_ns
        }


NO_GOAL = Goal()


class TimingPlan(Protocol):
    """How to time a load. `measure` may be called on any number of loads."""

    @property
    def label(self) -> str: ...

    @property
    def batches(self) -> Sequence[Arrays]:
        """The inputs that are timed."""

    @property
    def inputs_mb(self) -> float:
        """The memory that those take in the engine's process."""

    @property
    def is_paired_alike(self) -> bool:
        """True if a paired check puts the same load on the model as this does."""

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        """Warms up and times one load."""
