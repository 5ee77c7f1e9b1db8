"""The plain scenario: one call after another."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import cycle
from time import perf_counter_ns

import numpy as np

from pytest_infer.child import linux
from pytest_infer.child.feed import Call, Feed
from pytest_infer.child.scenario import Series, WatchedSeries

# A call that lost its core to another process takes longer than this.
_PREEMPTED_NS = 100_000
# Reading the waits takes a few microseconds, which is nothing beside a call this long.
_WATCHED_NS = 5_000_000
LONG_CALL_NS = 30_000_000
"""From this length on, a call is too costly to make twice, and long enough to refill the caches by itself."""


class Sequential:
    """Cycles through the first `count` batches of a feed. Each run goes on where the last one ended."""

    def __init__(self, feed: Feed, count: int) -> None:
        self._feed, self._count = feed, count
        self._position = 0
        self._is_plain = False
        self.watching = False
        """True if each call's waits for other processes are read."""
        self.finite_batches: list[int] = []
        """The batches whose outputs were seen to be finite after a long timed call, in order."""

    @property
    def has_cold_shapes(self) -> bool:
        return not all(map(self._feed.is_warm, range(self._position, self._count)))

    def warm_ahead(self, seconds: float) -> None:
        """Warms up the shapes that come next, for about this long, and at least the first."""
        deadline_ns = perf_counter_ns() + int(2 * seconds * 1e9)
        for batch in range(self._position, self._count):
            self._feed.warm(batch)
            if perf_counter_ns() >= deadline_ns:
                break

    def run(self, seconds: float) -> Series:
        """It ends early at a shape that is not warm yet."""
        feed, batches = self._feed, [(self._position + at) % self._count for at in range(self._count)]
        self._is_plain = self._is_plain or all(map(feed.is_plain, batches))
        if self._is_plain and not self.watching:
            series = _loop([feed.plain_calls[batch] for batch in batches], seconds)
        else:
            series = self._call_by_call(batches, seconds, watching=self.watching)
        self._position += len(series["latencies_ns"])
        return series

    def warm_up(self, seconds: float, batch: int) -> Series:
        """As `run`, on one batch alone."""
        self._feed.warm(batch, calls=0)
        if self._feed.is_plain(batch):
            series = _loop([self._feed.plain_calls[batch]], seconds)
        else:
            series = self._call_by_call([batch], seconds, watching=False)
        self.watching = bool(series["latencies_ns"].min() >= _WATCHED_NS)
        return series

    def time_net(self, calls: int, batch: int) -> list[int]:
        """The latency of each call in ns, less the time for which other processes had this thread's core."""
        feed, clock = self._feed, perf_counter_ns
        feed.warm(batch)
        latencies_ns = []
        with linux.foreign_waits() as waited_ns:
            for _ in range(calls):
                call = feed.call(batch)
                if not (is_plain := feed.is_plain(batch)):
                    waited_ns()
                start_ns = clock()
                call()
                call_ns = clock() - start_ns
                latencies_ns.append(_net(call_ns, waited_ns() if call_ns > _PREEMPTED_NS else 0))
                if not is_plain:
                    feed.check(batch)
                    waited_ns()
        return latencies_ns

    def time_on_cpu(self, batch: int) -> tuple[int, int]:
        usage = linux.cpu_usage_of(self._feed.call(batch))
        self._feed.check(batch)
        return usage

    def _call_by_call(self, batches: Sequence[int], seconds: float, *, watching: bool) -> Series:
        """Times each call apart from what the feed does around it, and learns what it can from long calls."""
        feed, latencies_ns, net_ns = self._feed, array("q"), array("q")
        with linux.foreign_waits() if watching else nullcontext(int) as waited_ns:
            first_ns = perf_counter_ns()
            for batch in cycle(batches):
                outputs, call = None, feed.call(batch)
                waited_ns()
                start_ns = perf_counter_ns()
                outputs = call()
                latencies_ns.append(perf_counter_ns() - start_ns)
                net_ns.append(_net(latencies_ns[-1], waited_ns()))
                feed.check(batch)
                is_last = (
                    len(latencies_ns) == len(batches) and not watching and all(map(feed.is_plain, batches))
                )
                upcoming = batches[len(latencies_ns) % len(batches)]
                if (wall_ns := perf_counter_ns() - first_ns) >= int(seconds * 1e9):
                    break
                if is_last or not feed.is_warm(upcoming):
                    break
        if watching and latencies_ns[-1] >= LONG_CALL_NS and _are_finite_arrays(outputs):
            self.finite_batches.append(batch)
        else:
            self.finite_batches.clear()
        series = Series(latencies_ns=np.array(latencies_ns, np.int64), wall_s=wall_ns / 1e9)
        return WatchedSeries(**series, net_ns=np.array(net_ns, np.int64)) if watching else series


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
    latencies_ns = np.diff(np.array(stamps_ns)).astype(np.int64)
    return Series(latencies_ns=latencies_ns, wall_s=(stamps_ns[-1] - stamps_ns[0]) / 1e9)
