"""Timing through a vendor's tool that has a loop of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pytest_infer.backends.abilities import SupportsFigures, SupportsTime
from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.scenario import Series

_PAIRING_S = 0.2


class ToolLoop:
    """The scenario of a tool that gives the time of each call."""

    def __init__(self, engine: SupportsTime, batches: Sequence[Arrays]) -> None:
        self._engine = engine
        self._batches = batches

    def run(self, seconds: float) -> Series:
        return self._time(0, seconds, 1)

    def time_net(self, calls: int, batch: int) -> list[int]:
        return [int(latency_ns) for latency_ns in self._time(batch, 0, calls)["latencies_ns"][:calls]]

    def _time(self, batch: int, seconds: float, min_calls: int) -> Series:
        latencies_ms, wall_ms = self._engine.time(self._batches[batch], seconds, min_calls)
        latencies_ns = np.array([max(1, round(latency_ms * 1e6)) for latency_ms in latencies_ms], np.int64)
        return Series(latencies_ns=latencies_ns, wall_s=wall_ms / 1e3)


class ToolSummary:
    """Stands in for a scenario where a tool gives only the mean time of its calls."""

    def __init__(self, engine: SupportsFigures, batches: Sequence[Arrays]) -> None:
        self._engine = engine
        self._batches = batches

    def metrics(self, seconds: float, batch: int = 0) -> Mapping[str, float]:
        return self._engine.figures(self._batches[batch], seconds)

    def time_net(self, calls: int, batch: int) -> list[int]:
        """The mean stands for each call, so a pair can judge only the typical call."""
        return [round(self.metrics(_PAIRING_S, batch)["mean_ms"] * 1e6)] * calls
