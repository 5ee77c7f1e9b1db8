"""Times two sides' generations in turns. Each request is timed whole, and counts in two parts."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pytest_infer.errors import EngineError
from pytest_infer.measure.paired.pair import Pair, deviation, middle_mean
from pytest_infer.measure.paired.pairing import PAIR_SHARE, is_lack_of_room
from pytest_infer.measure.token_timing import Generates, by_request

WHOLE = "request"
_ALTERNATED_ROUNDS = 4
# Below this, a time is that of the clock and of Python, and no model's.
_SHORTEST_NS = 10_000

_Turn = dict[str, float]
"""The median of each series in one turn, in ns."""


class Generator(Generates, Protocol):
    """What pairing needs of a loaded engine that is warm."""

    def suspend(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class TokenPairing:
    """Call `pair()` for as long as a verdict is open, and then `close()`."""

    loads: tuple[Callable[[], Generator], Callable[[], Generator]]
    """Today's side, then the other."""
    prompt_lengths: Sequence[int]
    max_tokens: int
    streams: int
    max_s: float
    clock: Callable[[], float] = time.monotonic
    keeps_loads: bool = False
    """True for two servers, which a new connection does not load again."""
    alternating: bool = False
    """Set once the two engines have failed to run side by side."""

    def __post_init__(self) -> None:
        self._engines: dict[int, Generator] = {}
        self._open = ExitStack()
        self._upcoming = itertools.cycle(spread_order(self.prompt_lengths))
        self.requests = 0
        self._loading_second = False
        self._start_s = self.clock()
        self._pairs = 0

    def pair(self) -> dict[str, Pair]:
        """Times a fresh pair of loads. It gives `ttft`, `tpot` and the `WHOLE` request."""
        try:
            rounds = self._alternated() if self.alternating else self._interleaved()
        except EngineError as error:
            may_fit_alone = is_lack_of_room(error, loading_second=self._loading_second)
            if self.alternating or self.keeps_loads or not may_fit_alone:
                raise
            self.alternating = True
            rounds = self._alternated()
        self._pairs += 1
        elapsed_s = self.clock() - self._start_s
        out_of_time = elapsed_s * (1 + 1 / self._pairs) > self.max_s
        logs = {
            name: [math.log(ours[name] / theirs[name]) for ours, theirs in rounds] for name in rounds[0][0]
        }
        return {
            name: Pair(middle_mean(each), deviation(each) / math.sqrt(len(each)), (), elapsed_s, out_of_time)
            for name, each in logs.items()
        }

    def close(self) -> None:
        self._engines = {}
        self._open.close()

    def _interleaved(self) -> list[tuple[_Turn, _Turn]]:
        start_s = self.clock()
        if not (self.keeps_loads and self._engines):
            self.close()
            for side in _order(self._pairs):
                self._loading_second = bool(self._engines)
                self._load(side)
            self._loading_second = False
        loaded_s = self.clock()
        end_s = loaded_s + min(2 * (loaded_s - start_s), self.max_s * PAIR_SHARE)
        rounds: list[tuple[_Turn, _Turn]] = []
        # In an even count of rounds, each side goes first as often as the other.
        # Where loads are kept, a pair costs nothing, and more of them give a narrower interval.
        while not rounds or (not self.keeps_loads and (len(rounds) % 2 or self.clock() < end_s)):
            prompts = self._next_prompts()
            turns = {side: self._turn(side, prompts) for side in _order(self._pairs + len(rounds))}
            rounds.append((turns[0], turns[1]))
        return rounds

    def _alternated(self) -> list[tuple[_Turn, _Turn]]:
        prompts, turns = [self._next_prompts() for _ in range(_ALTERNATED_ROUNDS)], {}
        for side in _order(self._pairs):
            self.close()
            self._load(side)
            turns[side] = [self._turn(side, each) for each in prompts]
        return list(zip(turns[0], turns[1], strict=True))

    def _load(self, side: int) -> None:
        engine = self._engines[side] = self.loads[side]()
        self._open.callback(engine.close)
        engine.suspend()

    def _next_prompts(self) -> list[int]:
        """Under load, a stream's second request is the first to meet the queue as it will stay."""
        count = 1 if self.streams == 1 else 2 * self.streams
        self.requests += count
        return list(itertools.islice(self._upcoming, count))

    def _turn(self, side: int, prompts: list[int]) -> _Turn:
        engine = self._engines[side]
        series = engine.time_tokens(prompts, self.streams, net=True)
        engine.suspend()
        series_ns = by_request(series, self.max_tokens) | {WHOLE: series["latencies_ns"]}
        return {name: max(_SHORTEST_NS, float(np.median(each))) for name, each in series_ns.items()}


def spread_order(lengths: Sequence[int]) -> list[int]:
    """The prompts' positions, so ordered that the first few already span all lengths, the longest first.

    A verdict may come after a few prompts, and a slowdown may affect only the long ones.
    """
    by_length = sorted(range(len(lengths)), key=lambda at: (lengths[at], at), reverse=True)
    # Reversing the bits of 0, 1, 2 and so on halves the gaps again and again.
    return [by_length[rank] for rank in sorted(range(len(lengths)), key=lambda rank: f"{rank:032b}"[::-1])]


def _order(turn: int) -> tuple[int, int]:
    return (0, 1) if turn % 2 else (1, 0)
