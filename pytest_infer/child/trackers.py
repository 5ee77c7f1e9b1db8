"""What is watched while a scenario runs, besides its latencies."""

from __future__ import annotations

import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns, process_time_ns
from typing import Protocol, TypeVar

import numpy as np

from pytest_infer.backends.abilities import SupportsTotals
from pytest_infer.child import linux
from pytest_infer.child.scenario import Scenario, Series

_Series = TypeVar("_Series", bound=Series)

_MAX_CPU_WAIT = 0.99
_NOTABLE_GROWTH_MB = 0.5
# These products fit the cache, and are too small for a second thread.
_MATRIX_SIZE, _PRODUCTS, _REPEATS = 64, 10, 5


class Tracker(Protocol):
    """Watches each run of a scenario from outside the timed calls, and sums them up as metrics."""

    def start(self) -> None: ...

    def stop(self, series: Series) -> None: ...

    def metrics(self) -> dict[str, float]:
        """The metrics of all runs so far. There are none before the first."""


def run_tracked(scenario: Scenario, seconds: float, trackers: Sequence[Tracker]) -> Series:
    return tracked(lambda: scenario.run(seconds), trackers)


def tracked(run: Callable[[], _Series], trackers: Sequence[Tracker]) -> _Series:
    """The first tracker is started last and stopped first, so it sees none of the others' work."""
    for tracker in reversed(trackers):
        tracker.start()
    series = run()
    for tracker in trackers:
        tracker.stop(series)
    return series


class CpuWait:
    """Gives `cpu_wait`, the share of the time that the engine was ready to run and had no core."""

    def __init__(self) -> None:
        self._timed_ns = self._waited_ns = 0

    def start(self) -> None:
        self._waits_ns = linux.cpu_waits_ns()
        self._used_ns, self._start_ns = process_time_ns(), perf_counter_ns()

    def stop(self, series: Series) -> None:
        run_ns, used_ns = perf_counter_ns() - self._start_ns, process_time_ns() - self._used_ns
        if not (after_ns := linux.cpu_waits_ns()):
            return
        # A call is held up while any of its threads waits. Their waits are taken as independent.
        shares = [(wait_ns - self._waits_ns.get(thread, 0)) / run_ns for thread, wait_ns in after_ns.items()]
        waiting = 1 - math.prod(min(1, max(0, 1 - share)) for share in shares)
        # Threads that outnumber the cores wait for each other, which is the engine's own cost.
        unused = max(0, 1 - used_ns / run_ns / linux.cpu_count())
        self._waited_ns += round(run_ns * min(waiting, unused * min(len(shares), linux.cpu_count())))
        self._timed_ns += run_ns

    def metrics(self) -> dict[str, float]:
        return {"cpu_wait": min(_MAX_CPU_WAIT, self._waited_ns / self._timed_ns)} if self._timed_ns else {}


class CoreSpeed:
    """Gives `relative_time`: an undisturbed call's time over that of fixed arithmetic on the same core.

    A neighbour on the core's other hyperthread can take 40% of its speed, and `cpu_wait` does not see that.
    """

    def __init__(self, batches: int) -> None:
        self._last_calls = max(_REPEATS, batches)
        self._relative_times: list[float] = []
        self._matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
        # The first product makes BLAS allocate its buffers, which must not count as the model's growth.
        self._product = np.dot(self._matrix, self._matrix)

    def start(self) -> None:
        """The arithmetic is timed after the run, next to the calls that it is compared with."""

    def stop(self, series: Series) -> None:
        matrix, product = self._matrix, self._product
        times_ns = []
        for _ in range(_REPEATS):
            start_ns = perf_counter_ns()
            for _ in range(_PRODUCTS):
                np.dot(matrix, matrix, product)
            times_ns.append(perf_counter_ns() - start_ns)
        if min(times_ns):
            self._relative_times.append(
                int(series["latencies_ns"][-self._last_calls :].min()) / min(times_ns)
            )

    def metrics(self) -> dict[str, float]:
        return {"relative_time": statistics.median(self._relative_times)} if self._relative_times else {}


class MemoryGrowth:
    """Gives `rss_growth_mb`: how much more memory the process holds after the timed calls than before."""

    def __init__(self) -> None:
        self._before_mb: float | None = None

    def start(self) -> None:
        self._before_mb = self._before_mb or _own_memory_mb()

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Leaves out what the process gains meanwhile."""
        before_mb = self._before_mb and _own_memory_mb()
        yield
        if before_mb and self._before_mb:
            self._before_mb += _own_memory_mb() - before_mb

    def stop(self, series: Series) -> None:
        """Memory is read when the metrics are, since the series itself takes some until then."""

    def metrics(self) -> dict[str, float]:
        if not self._before_mb:
            return {}
        if _own_memory_mb() - self._before_mb > _NOTABLE_GROWTH_MB:
            # Garbage that Python has not collected yet, or that malloc has not handed back, is no leak.
            gc.collect()
            linux.release_memory()
        return {"rss_growth_mb": round(max(0.0, _own_memory_mb() - self._before_mb), 3)}


def _own_memory_mb() -> float:
    """Mapped files are left out, since weights that are paged in late are no leak."""
    return linux.memory_mb("RssAnon") or linux.memory_mb("VmRSS") or 0.0


class CallParts:
    """Gives the mean time of each part of a call that the engine times itself, such as `compute_ms`."""

    def __init__(self, engine: SupportsTotals) -> None:
        self._engine = engine
        self._calls = 0
        self._parts_ms: defaultdict[str, float] = defaultdict(float)

    def start(self) -> None:
        self._before_ms = dict(self._engine.totals_ms())

    def stop(self, series: Series) -> None:
        self._calls += len(series["latencies_ns"])
        for part, total_ms in self._engine.totals_ms().items():
            self._parts_ms[part] += total_ms - self._before_ms.get(part, 0)

    def metrics(self) -> dict[str, float]:
        return {f"{part}_ms": total_ms / self._calls for part, total_ms in self._parts_ms.items()}


class ToolThroughput:
    """Gives `qps` from a tool's wall clock, since a tool may overlap its calls."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._calls, self._wall_s = 0, 0.0

    def start(self) -> None:
        """The tool reports its own wall clock."""

    def stop(self, series: Series) -> None:
        self._calls += len(series["latencies_ns"])
        self._wall_s += series["wall_s"]

    def metrics(self) -> dict[str, float]:
        return {"qps": self._batch * self._calls / self._wall_s} if self._calls else {}
