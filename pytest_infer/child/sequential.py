"""The plain scenario: one call after another."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import cycle
from time import perf_counter_ns

import numpy as np

from pytest_infer.child import linux
from pytest_infer.child.scenario import Call, Series

# A call that lost its core to another process takes longer than this.
_PREEMPTED_NS = 100_000


class Sequential:
    """Cycles through the batches. Each run goes on where the last one ended."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = list(calls)
        self._position = 0

    def run(self, seconds: float) -> Series:
        turn = self._position % len(self._calls)
        series = _loop(self._calls[turn:] + self._calls[:turn], seconds)
        self._position += len(series["latencies_ns"])
        return series

    def warm_up(self, seconds: float, batch: int) -> Series:
        """As `run`, on one batch alone."""
        return _loop([self._calls[batch]], seconds)

    def time_net(self, calls: int, batch: int) -> list[int]:
        """The latency of each call in ns, less the time for which other processes had this thread's core."""
        call, clock = self._calls[batch], perf_counter_ns
        latencies_ns = []
        with linux.foreign_waits() as waited_ns:
            for _ in range(calls):
                start_ns = clock()
                call()
                end_ns = clock()
                wait_ns = waited_ns() if end_ns - start_ns > _PREEMPTED_NS else 0
                # A wait that fell between two calls belongs to neither.
                latencies_ns.append(end_ns - start_ns - (wait_ns if wait_ns < end_ns - start_ns else 0))
        return latencies_ns


def _loop(calls: Sequence[Call], seconds: float) -> Series:
    """The clock is read once a call, so the latencies add up to the wall clock."""
    upcoming, clock = cycle(calls), perf_counter_ns
    stamps_ns = array("q", [clock()])
    stamp = stamps_ns.append
    deadline_ns = stamps_ns[0] + int(seconds * 1e9)
    for call in upcoming:
        call()
        stamp(now_ns := clock())
        if now_ns >= deadline_ns:
            break
    latencies_ns = np.diff(np.array(stamps_ns)).astype(np.int64)
    return Series(latencies_ns=latencies_ns, wall_s=(stamps_ns[-1] - stamps_ns[0]) / 1e9)
