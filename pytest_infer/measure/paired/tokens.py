"""The workload of a paired generation. Each request is timed whole, and counts in two parts."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pytest_infer.measure.paired.pair import WHOLE, Pair, deviation, middle_mean
from pytest_infer.measure.paired.pairing import CANDIDATE, OTHER, PairContext, Suspendable
from pytest_infer.measure.token_timing import Generates, by_request

_ALTERNATED_ROUNDS = 4
# Below this, a time is that of the clock and of Python, and no model's.
_SHORTEST_NS = 10_000

_Turn = dict[str, float]
"""The median of each series in one turn, in ns."""


class Generator(Generates, Suspendable, Protocol):
    """What pairing needs of a loaded engine whose prompts are prepared."""


@dataclass
class Requests:
    """Generations, which give the series `ttft`, `tpot` and the `WHOLE` request."""

    prompt_lengths: Sequence[int]
    max_tokens: int
    streams: int
    one_round: bool = False
    """True where loads are kept. A pair then costs nothing, and more of them give a narrower interval."""
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.requests = 0
        """How many each side has made."""
        self._upcoming = itertools.cycle(spread_order(self.prompt_lengths))

    def warm_up(self, side: int, engine: Generator) -> None:
        # Preparing its prompts has warmed it up.
        engine.suspend()

    def side_by_side(self, engines: Mapping[int, Generator], pair: PairContext) -> dict[str, Pair]:
        end_s = self.clock() + min(2 * pair.load_s, pair.max_s)
        rounds: list[tuple[_Turn, _Turn]] = []
        # In an even count of rounds, each side goes first as often as the other.
        while not rounds or (not self.one_round and (len(rounds) % 2 or self.clock() < end_s)):
            prompts = self._next_prompts()
            turns = {side: self._turn(engines[side], prompts) for side in _order(pair.number + len(rounds))}
            rounds.append((turns[CANDIDATE], turns[OTHER]))
        return _by_series(rounds)

    def one_at_a_time(self, load_alone: Callable[[int], Generator], pair: PairContext) -> dict[str, Pair]:
        prompts, turns = [self._next_prompts() for _ in range(_ALTERNATED_ROUNDS)], {}
        for side in _order(pair.number):
            engine = load_alone(side)
            turns[side] = [self._turn(engine, each) for each in prompts]
        return _by_series(list(zip(turns[CANDIDATE], turns[OTHER], strict=True)))

    def _next_prompts(self) -> list[int]:
        # Under load, a stream's second request is the first to meet the queue as it will stay.
        count = 1 if self.streams == 1 else 2 * self.streams
        self.requests += count
        return list(itertools.islice(self._upcoming, count))

    def _turn(self, engine: Generator, prompts: list[int]) -> _Turn:
        series = engine.time_tokens(prompts, self.streams, net=True)
        engine.suspend()
        series_ns = by_request(series, self.max_tokens) | {WHOLE: series["latencies_ns"]}
        return {name: max(_SHORTEST_NS, float(np.median(each))) for name, each in series_ns.items()}


def _by_series(rounds: Sequence[tuple[_Turn, _Turn]]) -> dict[str, Pair]:
    logs = {name: [math.log(ours[name] / theirs[name]) for ours, theirs in rounds] for name in rounds[0][0]}
    return {
        name: Pair(middle_mean(each), deviation(each) / math.sqrt(len(each))) for name, each in logs.items()
    }


def spread_order(lengths: Sequence[int]) -> list[int]:
    """The prompts' positions, so ordered that the first few already span all lengths, the longest first.

    A verdict may come after a few prompts, and a slowdown may affect only the long ones.
    """
    by_length = sorted(range(len(lengths)), key=lambda at: (lengths[at], at), reverse=True)
    # Reversing the bits of 0, 1, 2 and so on halves the gaps again and again.
    return [by_length[rank] for rank in sorted(range(len(lengths)), key=lambda rank: f"{rank:032b}"[::-1])]


def _order(turn: int) -> tuple[int, int]:
    return (CANDIDATE, OTHER) if turn % 2 else (OTHER, CANDIDATE)
