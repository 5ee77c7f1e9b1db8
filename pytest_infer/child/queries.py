"""Sends a fixed list of queries to streams, so that two sides, or two rates, can get the very same ones."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns, process_time_ns

import numpy as np

from pytest_infer.child.concurrent import Stream
from pytest_infer.child.scenario import Series

# This lets every stream be waiting before the first query is due.
_LEAD_NS = 5_000_000


class QuerySeries(Series):
    """`latencies_ns` is in the order of the queries."""

    busy_share: float
    """The CPU time of the engine's own process, over the wall clock."""


@dataclass(frozen=True)
class Queries:
    """The next free stream takes the next query."""

    batches: Sequence[int]
    """The prepared batch of each query."""
    streams: int
    arrivals_s: Sequence[float] | None = None
    """When each is due, from which its latency counts. Without these, it is sent once a stream is free."""
    bound_ms: float = math.inf
    most_slow: int = 0
    """Sending stops once more queries than this have taken longer than the bound."""

    def send(self, streams: Sequence[Stream]) -> QuerySeries:
        waiting, latencies_ns = (
            list(reversed(range(len(self.batches)))),
            np.zeros(len(self.batches), np.int64),
        )
        stop = threading.Event()
        slow: list[int] = []
        start_ns = perf_counter_ns() + (0 if self.arrivals_s is None else _LEAD_NS)

        def work(stream: Stream) -> None:
            while not stop.is_set():
                try:
                    query = waiting.pop()
                except IndexError:
                    return
                due_ns = perf_counter_ns()
                if self.arrivals_s is not None:
                    due_ns = start_ns + round(self.arrivals_s[query] * 1e9)
                    if stop.wait(max(0, due_ns - perf_counter_ns()) / 1e9):
                        return
                try:
                    stream.calls[self.batches[query] % len(stream.calls)]()
                except BaseException:
                    stop.set()
                    raise
                latencies_ns[query] = max(1, perf_counter_ns() - due_ns)
                if latencies_ns[query] > self.bound_ms * 1e6:
                    slow.append(query)
                    if len(slow) > self.most_slow:
                        stop.set()

        used_ns = process_time_ns()
        for running in [stream.start(partial(work, stream)) for stream in streams[: self.streams]]:
            running.result()
        wall_ns = max(1, perf_counter_ns() - start_ns)
        return QuerySeries(
            latencies_ns=latencies_ns[latencies_ns > 0],
            wall_s=wall_ns / 1e9,
            busy_share=(process_time_ns() - used_ns) / wall_ns,
        )
