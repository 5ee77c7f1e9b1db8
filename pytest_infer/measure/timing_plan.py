"""What timing calls and timing generations have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure.timing import Latencies, percentile
from pytest_infer.results.measurement import Timings

_TIME_FOR_A_BROKEN_LIMIT = 3
_NOTABLE_CPU_WAIT = 0.002


@dataclass(frozen=True)
class Goal:
    """What a test's limits ask of a timing, beyond its least duration. By default, nothing."""

    percentiles: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """Further metrics, such as `ttft_p90_ms`, each with its series and its percent."""
    shortfall: Callable[[Timings], float] = lambda measured: 0.0
    """How many more calls are wanted, as a share of those that were made."""
    is_broken: Callable[[Timings], bool] = lambda measured: False
    """True if a percentile is beyond its limit, and the calls are too few to show that."""
    is_met: Callable[[Timings], bool] = lambda measured: True
    """True if every limit on these timings holds."""

    def more_seconds(self, measured: Timings, so_far_s: float, max_s: float) -> float:
        """How much longer to time. A value beyond its limit gets more time, since it cannot pass."""
        max_s *= _TIME_FOR_A_BROKEN_LIMIT if self.is_broken(measured) else 1
        return min(self.shortfall(measured) * so_far_s, max_s - so_far_s)

    def needs_net_times(self, measured: Timings) -> bool:
        """True if other processes may be why a limit does not hold."""
        return measured.metrics.get("cpu_wait", 0) >= _NOTABLE_CPU_WAIT and not self.is_met(measured)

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
    def names(self) -> Sequence[str]:
        """What a message calls each of those."""

    @property
    def inputs_mb(self) -> float:
        """The memory that those take in the engine's process."""

    @property
    def traffic(self) -> Traffic | None:
        """The load that its calls are under."""

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        """Warms up and times one load."""
