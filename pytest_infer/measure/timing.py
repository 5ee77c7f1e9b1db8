"""Warms an engine up and times its calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.scenario import Series, WatchedSeries
from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.results.measurement import quantile_ranks

_BLOCK_S = 0.1
_WARM_UP_WINDOW_S = 0.01
# Where nothing is compiled or tuned while it runs, only the caches and the allocator have to warm up.
_FIXED_KERNELS_WINDOW_S = 0.002
_SETTLED_SHARE = 0.9
_COLD_FACTOR = 2
_QUEUED_FACTOR = 10

Latencies = NDArray[np.int64]


class Timed(Protocol):
    """What timing needs of a loaded engine."""

    def warm_up(self, seconds: float, batch: int) -> Series: ...

    def time(self, seconds: float) -> Series: ...


def distinct_shapes(batches: Sequence[Arrays]) -> list[int]:
    """The index of one batch of each shape."""
    return list({tuple(a.shape for a in inputs.values()): i for i, inputs in enumerate(batches)}.values())


def warm_up(engine: Timed, shapes: Sequence[int], max_s: float, *, has_fixed_kernels: bool = False) -> bool:
    """Calls each shape until two windows in a row are no faster. False if `max_s` ran out first.

    A single shape with long calls gets one, and `Timing.drop_cold_start` sees to those that still fall.
    """
    settled, window_s = True, _FIXED_KERNELS_WINDOW_S if has_fixed_kernels else _WARM_UP_WINDOW_S
    for index in shapes:
        best_ns, steady, spent_ns = math.inf, 0, 0
        while steady < 2 and spent_ns < max_s * 1e9 / len(shapes):
            window_ns = engine.warm_up(window_s, index)["latencies_ns"]
            typical_ns = float(np.median(window_ns))
            steady = steady + 1 if typical_ns >= _SETTLED_SHARE * best_ns else 0
            best_ns = min(best_ns, typical_ns)
            if len(shapes) == 1 and not spent_ns and LONG_CALL_NS <= typical_ns < max_s * 1e9:
                return True
            spent_ns += int(window_ns.sum())
        settled &= steady == 2
    return settled


class Timing:
    """The latencies of one load. It can be extended."""

    queue_grows = False

    def __init__(
        self, engine: Timed, batch: int, progress: Callable[[str], None], *, one_block: bool = False
    ) -> None:
        self._block_s = math.inf if one_block else _BLOCK_S
        self._engine = engine
        self._batch = batch
        self._progress = progress
        self.latencies_ns: Latencies = np.empty(0, np.int64)
        self.net_ns: Latencies = np.empty(0, np.int64)
        """The last calls less their waits for other processes, from when those were watched."""
        self.dropped = 0
        self._between_calls_ns = 0

    @property
    def calls(self) -> int:
        return len(self.latencies_ns)

    @property
    def seconds(self) -> float:
        """The time that they took, with that of any copies of their inputs."""
        return (int(self.latencies_ns.sum()) + self._between_calls_ns) / 1e9

    @property
    def _busy_s(self) -> float:
        return int(self.latencies_ns.sum()) / 1e9

    def extend(self, seconds: float) -> None:
        blocks = [self.latencies_ns]
        calls, left_ns = 0, round(seconds * 1e9)
        while left_ns > 0 or not calls:
            series = self._engine.time(min(max(left_ns, 0) / 1e9, self._block_s))
            blocks.append(series["latencies_ns"])
            if "net_ns" in series:
                self.net_ns = np.append(self.net_ns, cast("WatchedSeries", series)["net_ns"])
            between_ns = max(0, round(series["wall_s"] * 1e9) - int(blocks[-1].sum()))
            self._between_calls_ns += between_ns
            left_ns -= int(blocks[-1].sum()) + between_ns
            calls += len(blocks[-1])
            self._progress(f"timed {self.calls + calls} calls")
        self.latencies_ns = np.concatenate(blocks)

    def drop_cold_start(self) -> None:
        """Drops opening calls that were far slower than the rest, and long ones that were still falling."""
        calls = self.calls
        if self.latencies_ns[0] >= LONG_CALL_NS:
            falling = self.latencies_ns[1:] < _SETTLED_SHARE * self.latencies_ns[:-1]
            self.latencies_ns = self.latencies_ns[int(np.argmin([*falling, False])) :]
        late_ns = np.median(self.latencies_ns[-max(1, self.calls // 4) :])
        first_warm = int(np.argmax(self.latencies_ns <= _COLD_FACTOR * late_ns))
        self.latencies_ns = self.latencies_ns[first_warm:]
        self.net_ns, self.dropped = self.net_ns[-self.calls :], self.dropped + calls - self.calls

    def percentile_ms(self, percent: float) -> float:
        return percentile(self.latencies_ns, percent) / 1e6

    def quantiles_ms(self) -> list[float]:
        return quantiles_ms(self.latencies_ns)

    def metrics(self) -> dict[str, float]:
        rate = {"qps": self._batch * self.calls / self._busy_s}
        return rate | latency_metrics(self.latencies_ns) | {"calls": self.calls}


def latency_metrics(latencies_ns: Latencies) -> dict[str, float]:
    return {
        "mean_ms": int(latencies_ns.sum()) / len(latencies_ns) / 1e6,
        "min_ms": int(latencies_ns.min()) / 1e6,
        "max_ms": int(latencies_ns.max()) / 1e6,
        **{f"p{percent}_ms": percentile(latencies_ns, percent) / 1e6 for percent in (50, 90, 95, 99)},
    }


class TrafficTiming(Timing):
    """Latencies under load. They overlap or leave gaps, so they do not add up to the wall clock."""

    def __init__(
        self, engine: Timed, samples: int, progress: Callable[[str], None], run: Callable[[float], Series]
    ) -> None:
        super().__init__(engine, samples, progress)
        self._run = run
        self.wall_s = self._asked_s = 0.0

    @property
    def seconds(self) -> float:
        return max(self.wall_s, self._asked_s)

    @property
    def _busy_s(self) -> float:
        return self.seconds

    def extend(self, seconds: float) -> None:
        """Makes one long run, since a queue that grows slowly shows only in a long one."""
        seconds = max(seconds, _BLOCK_S)
        self._progress(f"under load for {seconds:.3g} s")
        series = self._run(seconds)
        latencies_ns = series["latencies_ns"]
        self.latencies_ns = np.concatenate([self.latencies_ns, latencies_ns])
        self.queue_grows = keeps_rising(latencies_ns)
        self.wall_s += series["wall_s"]
        self._asked_s += seconds

    def drop_cold_start(self) -> None:
        """Under load, slow opening queries waited in the queue, so they count."""


def keeps_rising(latencies_ns: Latencies) -> bool:
    """True if each third of a run waited longer than the one before, as in a queue past its capacity."""
    if len(latencies_ns) < 3:
        return False
    early, middle, late = (float(np.median(part)) for part in np.array_split(latencies_ns, 3))
    return early < middle < late and late > max(2 * early, _QUEUED_FACTOR * int(latencies_ns.min()))


def percentile(values: Latencies, percent: float) -> int:
    """The nearest-rank percentile, in exact arithmetic."""
    index = max(1, math.ceil(Fraction(str(percent)) * len(values) / 100)) - 1
    return int(np.partition(values, index)[index])


def quantiles_ms(latencies_ns: Latencies) -> list[float]:
    """The fastest call, then percentiles 1 to 100."""
    ranks = quantile_ranks(len(latencies_ns))
    return [float(f"{each_ns / 1e6:.5g}") for each_ns in np.sort(latencies_ns)[ranks]]


def shapes_of(batches: Sequence[Arrays]) -> list[list[list[int]]]:
    """The shape of each input of each batch."""
    return [[list(values.shape) for values in inputs.values()] for inputs in batches]
