"""What measuring returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_infer.results.layers import Layer
from pytest_infer.results.metrics import TOKEN_MEDIANS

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
    token_quantiles_ms: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The same for each series of a generation, such as "ttft"."""
    model_sha256: str | None = None
    layers: Sequence[Layer] = ()
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    latencies_ns: NDArray[np.int64] | None = field(default=None, compare=False, repr=False)
    """The time of each call. A result does not store these."""
    token_series_ns: Mapping[str, NDArray[np.int64]] = field(default_factory=dict, compare=False, repr=False)
    """The same for each series of a generation."""
    texts: Sequence[str] = field(default=(), compare=False, repr=False)
    """What was generated from each prompt. A result does not store these either."""
    net_latencies_ns: Sequence[int] = field(default=(), compare=False, repr=False)
    """Each call's time less waits for other processes, where calls are long enough to watch one by one."""
    cpu_waits_ms: Mapping[str, float] = field(default_factory=dict, compare=False)
    """How much of `load_ms` and `first_ms` was spent waiting for other processes. It is not stored either."""

    def name(self, metric: str) -> str:
        """The metric's name in results, limits and messages."""
        return self.prefix + metric

    @property
    def speed_metrics(self) -> list[str]:
        """The metrics that stand for its speed. Some tools' logs give a mean time and no throughput."""
        timed = self.metrics.keys() - self.better.keys()
        of_calls = [name for name in ("qps", "mean_ms") if name in timed]
        return of_calls[:1] + [name for name in TOKEN_MEDIANS if name in timed]

    @property
    def speed_metric(self) -> str | None:
        return next(iter(self.speed_metrics), None)

    @property
    def rate_metric(self) -> str:
        """The throughput that a baseline keeps a history of."""
        return "tokens_per_s" if self.speed_metric in TOKEN_MEDIANS else "qps"

    def calls_slower_than(self, limit_ms: float) -> int | None:
        """The exact count where each call's time is at hand, else the fewest that the quantiles allow."""
        if self.latencies_ns is not None:
            return int((self.latencies_ns > limit_ms * 1e6).sum())
        calls = int(self.metrics.get("calls", 0))
        if not (self.quantiles_ms and calls):
            return None
        above = sum(quantile_ms > limit_ms for quantile_ms in self.quantiles_ms)
        return max(0, above - 1) * calls // max(1, len(self.quantiles_ms) - 1)
