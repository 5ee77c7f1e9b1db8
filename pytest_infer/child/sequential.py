"""The plain scenario: one call after another."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from itertools import cycle
from time import perf_counter_ns

import numpy as np

from pytest_infer.child import linux
from pytest_infer.child.scenario import Call, Series

# A call that lost its core to another process takes longer than this.
_PREEMPTED_NS = 100_000
# Reading the waits takes a few microseconds, which is nothing beside a call this long.
_WATCHED_NS = 5_000_000
LONG_CALL_NS = 30_000_000
"""From this length on, a call is too costly to make twice, and long enough to refill the caches by itself."""


class Sequential:
    """Cycles through the batches. Each run goes on where the last one ended."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = list(calls)
        self._position = 0
        self._watching = False
        self.net_latencies_ns: list[int] = []
        """The timed calls less their waits for other processes. It is empty if the calls are short."""
        self.finite_batches: list[int] = []
        """The batches whose outputs were seen to be finite after a long timed call, in order."""

    def run(self, seconds: float) -> Series:
        turn = self._position % len(self._calls)
        calls = self._calls[turn:] + self._calls[:turn]
        series = self._watched_loop(calls, seconds) if self._watching else _loop(calls, seconds)
        self._position += len(series["latencies_ns"])
        return series

    def warm_up(self, seconds: float, batch: int) -> Series:
        """As `run`, on one batch alone."""
        series = _loop([self._calls[batch]], seconds)
        self._watching = bool(series["latencies_ns"].min() >= _WATCHED_NS)
        return series

    def time_net(self, calls: int, batch: int) -> list[int]:
        """The latency of each call in ns, less the time for which other processes had this thread's core."""
        call, clock = self._calls[batch], perf_counter_ns
        latencies_ns = []
        with linux.foreign_waits() as waited_ns:
            for _ in range(calls):
                start_ns = clock()
                call()
                call_ns = clock() - start_ns
                latencies_ns.append(_net(call_ns, waited_ns() if call_ns > _PREEMPTED_NS else 0))
        return latencies_ns

    def time_on_cpu(self, batch: int) -> tuple[int, int]:
        return linux.cpu_usage_of(self._calls[batch])

    def _watched_loop(self, calls: Sequence[Call], seconds: float) -> Series:
        """As `_loop`, and it learns from long calls what would otherwise take further calls."""
        with linux.foreign_waits() as waited_ns:
            stamps_ns = [perf_counter_ns()]
            for call in cycle(calls):
                outputs = call()
                stamps_ns.append(perf_counter_ns())
                self.net_latencies_ns.append(_net(stamps_ns[-1] - stamps_ns[-2], waited_ns()))
                if stamps_ns[-1] - stamps_ns[0] >= int(seconds * 1e9):
                    break
                outputs = None
        if stamps_ns[-1] - stamps_ns[-2] >= LONG_CALL_NS and _are_finite_arrays(outputs):
            self.finite_batches.append((self._position + len(stamps_ns) - 2) % len(calls))
        else:
            self.finite_batches.clear()
        return _series(stamps_ns)


def _net(call_ns: int, wait_ns: int) -> int:
    """A wait that fell between two calls belongs to neither."""
    return call_ns - (wait_ns if wait_ns < call_ns else 0)


def _are_finite_arrays(outputs: object) -> bool:
    """False too for a runtime's own objects, which only its engine's `run` can read."""
    values = list(outputs.values()) if isinstance(outputs, Mapping) else outputs
    return all(
        isinstance(each, np.ndarray) and (each.dtype.kind not in "fc" or np.isfinite(each).all())
        for each in (values if isinstance(values, list | tuple) and values else [values])
    )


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
    return _series(stamps_ns)


def _series(stamps_ns: Sequence[int]) -> Series:
    latencies_ns = np.diff(np.array(stamps_ns)).astype(np.int64)
    return Series(latencies_ns=latencies_ns, wall_s=(stamps_ns[-1] - stamps_ns[0]) / 1e9)
