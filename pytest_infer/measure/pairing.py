"""Times two sides against each other on one device, in short blocks in random order."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from pytest_infer.errors import EngineError
from pytest_infer.measure.timing import Latencies, Timed, percentile

_BLOCK_S = 0.008
_SIDE_S = 0.07
# Enough to meet a stall that comes once in twenty calls.
_SIDE_CALLS = 20
_MIN_ROUNDS = 2
_MIN_PAIRS = 3
_PAIRS_IN_BUDGET = 24
_WARM_UP_FACTOR = 1.5
_MAX_WARM_UP_BLOCKS = 50


class Side(Timed, Protocol):
    def suspend(self) -> None: ...

    def close(self) -> None: ...


Load = Callable[[], Side]
"""Gives a fresh engine, with its inputs prepared."""


@dataclass
class Pairing:
    loads: tuple[Load, Load]
    """Today's side, then the other."""
    batches: int
    max_s: float
    clock: Callable[[], float] = time.monotonic
    alternating: bool = False
    """Set once the two engines have failed to run side by side."""

    def __post_init__(self) -> None:
        self._random = random.Random(0)
        self._turns = count()

    def pairs(self) -> Iterator[tuple[dict[str, float], float]]:
        """For each fresh pair of loads, the logs of today's times over the other's, and the budget spent."""
        start_s = self.clock()
        for done in count(1):
            try:
                rounds = self._alternated() if self.alternating else self._interleaved()
            except EngineError:
                if self.alternating:
                    raise
                # Two may not fit in memory. A fault of either one alone will show again.
                self.alternating = True
                rounds = self._alternated()
            spent = (self.clock() - start_s) / self.max_s
            yield _log_ratios(rounds), spent
            if spent >= 1 and done >= _MIN_PAIRS:
                return

    def _order(self) -> list[int]:
        return self._random.sample([0, 1], 2)

    def _interleaved(self) -> Sequence[list[Latencies]]:
        blocks: tuple[list[Latencies], ...] = ([], [])
        with ExitStack() as stack:
            engines = {side: self._loaded(side, stack) for side in self._order()}
            while not self._enough(*blocks):
                # Both sides get the same batch in a round, since batches may differ in cost.
                batch = next(self._turns) % self.batches
                for side in self._order():
                    blocks[side].append(_block(engines[side], batch))
        return blocks

    def _alternated(self) -> Sequence[list[Latencies]]:
        blocks: tuple[list[Latencies], ...] = ([], [])
        first = next(self._turns)
        for side in self._order():
            with ExitStack() as stack:
                engine = self._loaded(side, stack)
                while not self._enough(blocks[side]):
                    blocks[side].append(_block(engine, (first + len(blocks[side])) % self.batches))
        return blocks

    def _loaded(self, side: int, stack: ExitStack) -> Side:
        engine = self.loads[side]()
        stack.callback(engine.close)
        previous_ns = math.inf
        for _ in range(_MAX_WARM_UP_BLOCKS):
            typical_ns = float(np.median(engine.time(_BLOCK_S / 2, only=0)))
            if previous_ns <= _WARM_UP_FACTOR * typical_ns:
                break
            previous_ns = typical_ns
        engine.suspend()
        return engine

    def _enough(self, *sides: list[Latencies]) -> bool:
        seconds = [sum(int(block.sum()) for block in blocks) / 1e9 for blocks in sides]
        calls = min(sum(map(len, blocks)) for blocks in sides)
        full = calls >= _SIDE_CALLS and max(seconds) >= _SIDE_S
        return len(sides[0]) >= _MIN_ROUNDS and (full or max(seconds) >= self.max_s / _PAIRS_IN_BUDGET / 2)


def _block(engine: Side, batch: int) -> Latencies:
    latencies_ns = engine.time(_BLOCK_S, only=batch)
    engine.suspend()
    # The first call finds the caches filled by the other side.
    return latencies_ns[1:] if len(latencies_ns) > 2 else latencies_ns


def _log_ratios(rounds: Sequence[list[Latencies]]) -> dict[str, float]:
    typical = [math.log(np.median(ours) / np.median(theirs)) for ours, theirs in zip(*rounds, strict=False)]
    today_ns, other_ns = (np.concatenate(blocks) for blocks in rounds)
    return {
        "qps": statistics.median(typical),
        "p99_ms": math.log(percentile(today_ns, 99) / percentile(other_ns, 99)),
        "mean_ms": math.log(today_ns.mean() / other_ns.mean()),
    }
