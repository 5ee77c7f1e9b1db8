"""Runs a pass over a dataset on the test's own engine, and on copies of it on idle devices.

Samples are prepared and their outputs are handed on by the test's own thread, in order, so the user's
functions see what they would on one device. Each engine has a thread that only carries batches to it.
A copy is added while the pass waits for its engines and has enough left to repay a load. It gives its device
up after the batch that it is on when another test asks. A copy that fails leaves its batch to the others.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.copies import SpareCopy, most_copies
from pytest_infer.errors import InferError

_T = TypeVar("_T")
_POLL_S = 0.05
# A new process takes about this long to import its runtime, on top of the load.
_START_S = 0.25
# Below this, handing a batch to a thread costs as much as running it.
_SHORTEST_CALL_S = 0.001
_WAITING_SHARE = 0.25
_QUEUED_BYTES, _MOST_QUEUED = 64_000_000, 64


@dataclass
class _Job:
    inputs: Arrays
    outputs: Future[Arrays] = field(default_factory=Future)


def spread(
    engine: LoadedEngine,
    new_copy: Callable[[], SpareCopy | None],
    work: Iterable[tuple[_T, Arrays]],
    batches: int,
    tick: Callable[[], None],
) -> Generator[tuple[_T, Arrays, Arrays], None, None]:
    """As `engine.run_each`, for this many batches. Close the result."""
    upcoming = iter(work)
    if (first := next(upcoming, None)) is None:
        return
    start_s = time.monotonic()
    outputs = engine.run_unchecked(first[1])
    call_s = time.monotonic() - start_s
    yield *first, outputs
    if call_s < _SHORTEST_CALL_S or call_s * (batches - 1) < 2 * (engine.load_s + _START_S):
        yield from engine.run_each(upcoming)
        return
    size_bytes = sum(each.nbytes for side in (first[1], outputs) for each in side.values())
    engines = _Engines(engine, new_copy, call_s, size_bytes)
    pending: deque[tuple[_T, _Job]] = deque()
    try:
        for left in range(batches - 1, 0, -1):
            while len(pending) < engines.window and (item := next(upcoming, None)):
                pending.append((item[0], engines.submit(item[1])))
            tag, job = pending.popleft()
            engines.wait_for(job, left, tick)
            yield tag, job.inputs, job.outputs.result()
    except (KeyboardInterrupt, SystemExit):
        engines.kill()
        raise
    finally:
        engines.stop()


class _Engines:
    """The engines of one pass, each of which takes the next batch when it is free."""

    def __init__(
        self, own: LoadedEngine, new_copy: Callable[[], SpareCopy | None], call_s: float, size_bytes: int
    ) -> None:
        self._own, self._new_copy = own, new_copy
        self._call_s, self._size_bytes = call_s, size_bytes
        self._start_cost_s = own.load_s + _START_S
        self._most_copies = most_copies(own)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._copies: list[SpareCopy] = []
        self._threads: list[threading.Thread] = []
        # The pool of processes serves one thread at a time.
        self._pool_lock = threading.Lock()
        self._is_stopping = self._has_failed_copy = False
        self._since_s, self._waited_s = time.monotonic(), 0.0
        self._start(self._serve_own)

    @property
    def window(self) -> int:
        """How many batches may be under way. They keep every engine busy while a copy loads."""
        count = 1 + len(self._copies)
        during_a_load = min(int(count * self._start_cost_s / self._call_s), _MOST_QUEUED)
        return count + max(2, min(during_a_load, _QUEUED_BYTES // max(1, self._size_bytes)))

    def submit(self, inputs: Arrays) -> _Job:
        self._jobs.put(job := _Job(inputs))
        return job

    def wait_for(self, job: _Job, left: int, tick: Callable[[], None]) -> None:
        """Waits for a job, of `left` that are still to end, and adds engines meanwhile."""
        while not job.outputs.done():
            start_s = time.monotonic()
            self._add_copies(left)
            wait([job.outputs], _POLL_S)
            self._waited_s += time.monotonic() - start_s
            tick()

    def _add_copies(self, left: int) -> None:
        elapsed_s = time.monotonic() - self._since_s
        if self._copies and elapsed_s < max(self._call_s, _POLL_S):
            return
        # Where preparing the samples is what takes the time, another engine would only wait.
        is_waiting = not self._copies or self._waited_s > _WAITING_SHARE * elapsed_s
        self._since_s, self._waited_s = time.monotonic(), 0.0
        repays = self._call_s * left / (1 + len(self._copies)) > 2 * self._start_cost_s
        if is_waiting and repays and not self._has_failed_copy and len(self._copies) < self._most_copies:
            try:
                with self._pool_lock:
                    copy = self._new_copy()
            except InferError:
                copy, self._has_failed_copy = None, True
            if copy:
                self._copies.append(copy)
                self._start(lambda: self._serve_copy(copy))

    def _start(self, serve: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=serve, name="pytest-infer-pass", daemon=True))
        self._threads[-1].start()

    def _serve_own(self) -> None:
        while (job := self._jobs.get()) is not None and not self._is_stopping:
            start_s = time.monotonic()
            try:
                job.outputs.set_result(self._own.run_unchecked(job.inputs))
                self._call_s = time.monotonic() - start_s
            except BaseException as error:
                job.outputs.set_exception(error)
                # Batches that a copy hands back must fail too, and not wait for ever.
                while (job := self._jobs.get()) is not None:
                    job.outputs.set_exception(error)
                return

    def _serve_copy(self, copy: SpareCopy) -> None:
        job = None
        try:
            while not (self._is_stopping or copy.is_wanted()):
                with suppress(queue.Empty):
                    if (job := self._jobs.get(timeout=_POLL_S)) is None:
                        return
                    job.outputs.set_result(copy.engine.run_unchecked(job.inputs))
                    job = None
        except Exception:  # The own engine will run this batch, and say what is wrong with it.
            self._has_failed_copy = True
            if job:
                self._jobs.put(job)
        finally:
            with self._pool_lock, suppress(InferError):
                copy.close()
            self._copies.remove(copy)

    def kill(self) -> None:
        """Ends the engines that are in the middle of a call, so that an interrupt does not wait for them."""
        self._is_stopping = True
        for engine in (self._own, *(copy.engine for copy in list(self._copies))):
            engine.abort()

    def stop(self) -> None:
        self._is_stopping = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
