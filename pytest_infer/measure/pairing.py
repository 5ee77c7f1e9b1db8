"""Times two sides against each other on one device, in short blocks in random order."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from pytest_infer.engine.client import NonFiniteOutput
from pytest_infer.errors import EngineCrashed, EngineError, OutOfMemory
from pytest_infer.measure.timing import Latencies, percentile

# A shared machine's speed changes within milliseconds, so the sides take turns that often.
_BLOCK_NS = 1_500_000
_SIDE_NS = 30_000_000
# In a longer call, refilling the caches after the other side's turn does not matter.
_COLD_CALL_NS = 5_000_000
# Enough to meet a stall that comes once in twenty calls.
_SIDE_CALLS = 20
_STALLS_A_LOAD = 3
_STALL_FACTOR = 2
_PROBE_CALLS, _PROBE_NS = 300, 1_000_000_000
_TOOL_CALLS = 24
_MIN_ROUNDS = 2
_MIN_PAIRS = 3
_PAIRS_IN_BUDGET = 24
_TAIL_CALLS, _TAIL_NS = 48, 300_000_000
_WARM_UP_FACTOR = 1.5
_MAX_WARM_UP_BLOCKS = 50

_Sides = Sequence[list[int]]
"""Call latencies in ns: today's, then the other side's. Equal places were timed in the same round."""


class Side(Protocol):
    """What pairing needs of a loaded engine."""

    self_timed: bool

    def time_net(self, calls: int, batch: int) -> list[int]: ...

    def suspend(self) -> None: ...

    def close(self) -> None: ...


Load = Callable[[], Side]
"""Gives a fresh engine, with its inputs prepared."""


@dataclass
class Pairing:
    """Loads both sides again and again, and times each pair of loads."""

    loads: tuple[Load, Load]
    """Today's side, then the other."""
    batches: int
    max_s: float
    clock: Callable[[], float] = time.monotonic
    stall_spacing: int = 0
    """The calls from one of today's stalls to the next, if it has any. Each load is to meet a few."""
    alternating: bool = False
    """Set once the two engines have failed to run side by side."""

    def __post_init__(self) -> None:
        self._random = random.Random(0)
        self._turns = count()
        self._loading_second = False
        self._block_calls = self._side_calls = 0

    def pairs(self, spare: int = 0) -> Iterator[tuple[dict[str, float], float]]:
        """For each fresh pair of loads, the logs of today's times over the other's, and the budget spent.

        A tail needs more calls than one short pair has, so its ratios come with every few pairs.
        Up to `spare` pairs may be drawn after the budget has gone.
        """
        start_s = self.clock()
        pooled: _Sides = ([], [])
        for done in count(1):
            sides = self._pair()
            spent = (self.clock() - start_s) / self.max_s
            log_ratios = {"qps": _typical(sides, self._block_calls)}
            pooled = [earlier + later for earlier, later in zip(pooled, sides, strict=True)]
            if len(pooled[0]) >= _TAIL_CALLS or max(map(sum, pooled)) >= min(_TAIL_NS, self._side_budget_ns):
                log_ratios |= _tails(pooled)
                pooled = ([], [])
            yield log_ratios, spent
            if spent >= 1 and done >= _MIN_PAIRS and (spare := spare - 1) < 0:
                return

    @property
    def _side_budget_ns(self) -> float:
        return self.max_s * 1e9 / _PAIRS_IN_BUDGET / 2

    def _order(self) -> list[int]:
        return self._random.sample([0, 1], 2)

    def _pair(self) -> _Sides:
        if not self.alternating:
            try:
                return self._interleaved()
            except EngineError as error:
                # Two may not fit in memory, and a device that holds one engine at a time refuses the second.
                # Any other fault is the model's, even if it would not recur.
                refused = self._loading_second and not isinstance(error, EngineCrashed | NonFiniteOutput)
                if not (refused or isinstance(error, OutOfMemory)):
                    raise
                self.alternating = True
        return self._alternated()

    def _interleaved(self) -> _Sides:
        sides: _Sides = ([], [])
        with ExitStack() as stack:
            engines: dict[int, Side] = {}
            for side in self._order():
                self._loading_second = bool(engines)
                engines[side] = self._loaded(side, stack)
            self._loading_second = False
            while not self._enough(*sides):
                # Both sides get the same batch in a round, since batches may differ in cost.
                batch = next(self._turns) % self.batches
                for side in self._order():
                    sides[side].extend(engines[side].time_net(self._block_calls, batch))
                    engines[side].suspend()
        return sides

    def _alternated(self) -> _Sides:
        sides: _Sides = ([], [])
        first = next(self._turns)
        for side in self._order():
            with ExitStack() as stack:
                engine, turns = self._loaded(side, stack), count(first)
                while not self._enough(sides[side]):
                    sides[side].extend(engine.time_net(self._block_calls, next(turns) % self.batches))
        return sides

    def _loaded(self, side: int, stack: ExitStack) -> Side:
        engine = self.loads[side]()
        stack.callback(engine.close)
        if engine.self_timed:
            # A tool warms itself up, and starts too slowly for short turns.
            self._block_calls = self._side_calls = _TOOL_CALLS
            return engine
        previous_ns = math.inf
        for _ in range(_MAX_WARM_UP_BLOCKS):
            typical_ns = max(1000, min(engine.time_net(self._block_calls or 1, 0)))
            if previous_ns <= _WARM_UP_FACTOR * typical_ns:
                break
            previous_ns = typical_ns
        engine.suspend()
        if not self._block_calls:
            self._block_calls = math.ceil(_BLOCK_NS / typical_ns) + (typical_ns < _COLD_CALL_NS)
            self._side_calls = max(_SIDE_CALLS, _SIDE_NS // typical_ns, _STALLS_A_LOAD * self.stall_spacing)
        return engine

    def _enough(self, *sides: list[int]) -> bool:
        calls, spent_ns = len(sides[0]), max(map(sum, sides))
        full = calls >= self._side_calls
        return calls >= _MIN_ROUNDS * self._block_calls and (full or spent_ns >= self._side_budget_ns)


def stall_spacing(latencies_ns: Latencies, time_net: Callable[[int], Sequence[int]]) -> int:
    """The calls between stalls, or 0 if stalls are too rare to move p99.

    Slow calls in a benchmark may be other processes' doing, so a short probe without their time decides.
    """
    if not _spacing(latencies_ns):
        return 0
    calls = min(_PROBE_CALLS, math.ceil(_PROBE_NS / latencies_ns.mean()))
    return _spacing(np.array(time_net(calls)))


def _spacing(latencies_ns: Latencies) -> int:
    stalls = int((latencies_ns > _STALL_FACTOR * np.median(latencies_ns)).sum())
    return len(latencies_ns) // stalls if stalls * 100 >= len(latencies_ns) else 0


def _typical(sides: _Sides, block_calls: int) -> float:
    """The mean of the middle half of the log ratios of matching calls."""
    calls = min(map(len, sides))
    today_ns, other_ns = (np.maximum(side[:calls], 1).reshape(-1, block_calls) for side in sides)
    # A block's first call finds the caches cold, which would overstate what an added layer costs.
    ordered = np.sort(np.log(today_ns / other_ns)[:, min(1, block_calls - 1) :], axis=None)
    return float(ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean())


def _tails(sides: _Sides) -> dict[str, float]:
    today_ns, other_ns = (np.maximum(side, 1) for side in sides)
    return {
        "p99_ms": math.log(percentile(today_ns, 99) / percentile(other_ns, 99)),
        "mean_ms": math.log(today_ns.mean() / other_ns.mean()),
    }
