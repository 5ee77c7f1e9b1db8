"""The timing loops, which run in the engine's own process."""

from __future__ import annotations

import math
import statistics
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from time import perf_counter_ns, process_time_ns

import numpy as np
from numpy.typing import NDArray

from pytest_infer.child import linux

_MAX_CPU_WAIT = 0.99
# A call that lost its core to another process takes longer than this.
_PREEMPTED_NS = 100_000
# The yardstick: products that fit the cache, and are too small for a second thread.
_MATRIX_SIZE, _PRODUCTS, _REPEATS = 64, 10, 5
_PAIRING_S = 0.2


class Stopwatch:
    """Each loop returns call latencies in ns."""

    def __init__(self, calls: Sequence[Callable[[], object]], *, on_cpu: bool = False) -> None:
        self._calls = list(calls)
        self._on_cpu = on_cpu
        self._relative_times: list[float] = []
        self._position = self._timed_ns = self._waited_ns = 0

    def metrics(self) -> dict[str, float]:
        metrics = {"cpu_wait": min(_MAX_CPU_WAIT, self._waited_ns / self._timed_ns)} if self._timed_ns else {}
        if self._relative_times:
            metrics["relative_time"] = statistics.median(self._relative_times)
        return metrics

    def wall(self, seconds: float, min_calls: int, only: int | None) -> NDArray[np.int64]:
        """The clock is read once a call, so the latencies add up to the wall clock."""
        calls = self._calls if only is None else [self._calls[only]]
        turn = self._position % len(calls)
        upcoming = cycle(calls[turn:] + calls[:turn])
        waits_ns = linux.cpu_waits_ns() if only is None else {}
        used_ns = process_time_ns()
        clock = perf_counter_ns
        stamps_ns = array("q", [clock()])
        stamp = stamps_ns.append
        deadline_ns = stamps_ns[0] + int(seconds * 1e9)
        for call in islice(upcoming, min_calls - 1):
            call()
            stamp(clock())
        for call in upcoming:
            call()
            stamp(now_ns := clock())
            if now_ns >= deadline_ns:
                break
        used_ns = process_time_ns() - used_ns
        beside_ns = _yardstick_ns() if only is None and self._on_cpu else 0
        latencies_ns = np.diff(np.array(stamps_ns)).astype(np.int64)
        if only is None:
            self._position += len(latencies_ns)
            self._count_waits(waits_ns, stamps_ns[-1] - stamps_ns[0], used_ns)
        if beside_ns:
            self._relative_times.append(int(latencies_ns[-max(_REPEATS, len(calls)) :].min()) / beside_ns)
        return latencies_ns

    @contextmanager
    def counting_waits(self) -> Iterator[None]:
        """For calls that something else times."""
        waits_ns, used_ns, start_ns = linux.cpu_waits_ns(), process_time_ns(), perf_counter_ns()
        yield
        self._count_waits(waits_ns, perf_counter_ns() - start_ns, process_time_ns() - used_ns)

    def _count_waits(self, before_ns: dict[str, int], block_ns: int, used_ns: int) -> None:
        """A call is held up while any of its threads waits. Their waits are taken as independent."""
        if after_ns := linux.cpu_waits_ns():
            shares = [(wait_ns - before_ns.get(thread, 0)) / block_ns for thread, wait_ns in after_ns.items()]
            waiting = 1 - math.prod(min(1, max(0, 1 - share)) for share in shares)
            # Threads that outnumber the cores wait for each other, which is the engine's own cost.
            unused = max(0, 1 - used_ns / block_ns / linux.cpu_count())
            self._waited_ns += round(block_ns * min(waiting, unused * min(len(shares), linux.cpu_count())))
            self._timed_ns += block_ns

    def net(self, calls: int, only: int) -> list[int]:
        """Without the time for which other processes had this thread's core."""
        call, clock = self._calls[only], perf_counter_ns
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


def _yardstick_ns() -> int:
    """A core's speed of the moment. A neighbour on its other hyperthread can take 40% of it, unseen."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    product = np.empty_like(matrix)
    times_ns = []
    for _ in range(_REPEATS):
        start_ns = perf_counter_ns()
        for _ in range(_PRODUCTS):
            np.dot(matrix, matrix, product)
        times_ns.append(perf_counter_ns() - start_ns)
    return min(times_ns)


class SummaryStopwatch:
    """For a tool that gives no call's time, only their mean."""

    def __init__(self, summaries: Sequence[Callable[[float], dict[str, float]]]) -> None:
        self.summaries = summaries

    def metrics(self) -> dict[str, float]:
        return {}

    def net(self, calls: int, only: int) -> list[int]:
        """The mean stands for each call, so only the typical call of a pair means anything."""
        return [round(self.summaries[only](_PAIRING_S)["mean_ms"] * 1e6)] * calls


class ToolStopwatch:
    """Hands back the timings of a tool that has its own loop."""

    def __init__(
        self, timers: Sequence[Callable[[float, int], tuple[Sequence[float], float]]], batch: int
    ) -> None:
        self._timers = timers
        self._batch = batch
        self._calls, self._wall_ms = 0, 0.0

    def metrics(self) -> dict[str, float]:
        """A tool may overlap its calls, so QPS comes from its wall clock and not from their latencies."""
        return {"qps": self._batch * self._calls * 1e3 / self._wall_ms} if self._calls else {}

    def wall(self, seconds: float, min_calls: int, only: int | None) -> NDArray[np.int64]:
        latencies_ms, wall_ms = self._timers[only or 0](seconds, min_calls)
        self._calls += len(latencies_ms)
        self._wall_ms += wall_ms
        return np.array([max(1, round(latency_ms * 1e6)) for latency_ms in latencies_ms], np.int64)

    def net(self, calls: int, only: int) -> list[int]:
        return [int(latency_ns) for latency_ns in self.wall(0, calls, only)[:calls]]
