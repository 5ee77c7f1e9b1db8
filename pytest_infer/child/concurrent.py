"""Several engines in one process, each called from a thread of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np

from pytest_infer.backends.protocol import Arrays, Engine
from pytest_infer.child.feed import Feed, binder
from pytest_infer.child.scenario import Series

_T = TypeVar("_T")
_WARM_UP_CALLS = 3


class Stream:
    """One engine and the thread that loads and calls it, since CUDA binds a device to a thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._engine: Engine | None = None
        self.calls: list[Callable[[], Any]] = []
        self.call_ns = 0

    def start(self, work: Callable[[], _T]) -> Future[_T]:
        return self._thread.submit(work)

    def load(self, load: Callable[[], Engine], batches: Sequence[Arrays], warm: Stream | None = None) -> None:
        """`warm` is a stream that has warmed up the server which this one calls too."""
        self._engine = load()
        if warm:
            self.calls = Feed(binder(self._engine), batches).calls_on_copies()
            self.call_ns = warm.call_ns
            return
        self.calls = Feed(binder(self._engine), batches).calls_under_load()
        for call in self.calls[:1] * _WARM_UP_CALLS:
            start_ns = perf_counter_ns()
            call()
            self.call_ns = max(1, perf_counter_ns() - start_ns)

    def loop(self, deadline_ns: int) -> list[int]:
        """The clock before its first call, and after each."""
        stamps_ns = [perf_counter_ns()]
        for call in cycle(self.calls):
            call()
            stamps_ns.append(perf_counter_ns())
            if stamps_ns[-1] >= deadline_ns:
                break
        return stamps_ns

    def close(self) -> None:
        self.calls = []
        if self._engine:
            self.start(self._engine.close).result()
        self._thread.shutdown()


class Concurrent:
    """The scenario in which each stream starts its next call as soon as it has ended one."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams

    def run(self, seconds: float) -> Series:
        deadline_ns = perf_counter_ns() + int(seconds * 1e9)
        running = [stream.start(partial(stream.loop, deadline_ns)) for stream in self._streams]
        stamps_ns = [each.result() for each in running]
        wall_ns = max(each[-1] for each in stamps_ns) - min(each[0] for each in stamps_ns)
        latencies_ns = np.concatenate([np.diff(each) for each in stamps_ns]).astype(np.int64)
        by_end = np.argsort(np.concatenate([each[1:] for each in stamps_ns]), kind="stable")
        return Series(latencies_ns=latencies_ns[by_end], wall_s=wall_ns / 1e9)
