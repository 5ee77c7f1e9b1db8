"""What measuring returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_infer.results.layers import Layer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The outcome of one call such as `infer.benchmark()`, with each metric under its plain name.

    `Result.add` stores it under its label, and `Result.measurement` reads it back:

        result.add(Measurement(prefix="cold_", metrics={"qps": 90.0}))
        assert result.metrics["cold_qps"] == result.measurement("cold_").metrics["qps"]

    The other fields mean what those of the same name in `Result` do.
    """

    prefix: str = ""
    """The label and an underscore, or nothing."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    better: Mapping[str, str] = field(default_factory=dict)
    scored_on: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    scored_by: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    differences: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    timed_on: str | None = None
    timed_data: str | None = None
    quantiles_ms: Sequence[float] = ()
    model_sha256: str | None = None
    layers: Sequence[Layer] = ()
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    latencies_ns: NDArray[np.int64] | None = field(default=None, compare=False, repr=False)
    """The time of each call. A result does not store these."""
    net_latencies_ns: Sequence[int] = field(default=(), compare=False, repr=False)
    """The same less waits for other processes, where the calls are long enough to watch one by one."""
    cpu_waits_ms: Mapping[str, float] = field(default_factory=dict, compare=False)
    """How much of `load_ms` and `first_ms` was spent waiting for other processes. It is not stored either."""

    def name(self, metric: str) -> str:
        """The metric's name in results, limits and messages."""
        return self.prefix + metric

    @property
    def speed_metric(self) -> str | None:
        """The metric that stands for its speed. Some tools' logs give a mean time and no throughput."""
        timings = (name for name in ("qps", "mean_ms") if name in self.metrics and name not in self.better)
        return next(timings, None)

    def calls_slower_than(self, limit_ms: float) -> int | None:
        """The exact count where each call's time is at hand, else the fewest that the quantiles allow."""
        if self.latencies_ns is not None:
            return int((self.latencies_ns > limit_ms * 1e6).sum())
        calls = int(self.metrics.get("calls", 0))
        if not (self.quantiles_ms and calls):
            return None
        above = sum(quantile_ms > limit_ms for quantile_ms in self.quantiles_ms)
        return max(0, above - 1) * calls // max(1, len(self.quantiles_ms) - 1)
