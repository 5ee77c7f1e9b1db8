"""The workload of a paired generation. Each request is timed whole, and counts in two parts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pytest_infer.datasets.timing_order import spread
from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.measure.paired.pairing import CANDIDATE, OTHER, PairContext, Suspendable, in_turn
from pytest_infer.measure.paired.totals import ByInput, Seen, Totals
from pytest_infer.measure.token_timing import Generates, by_request

_ALTERNATED_ROUNDS = 4
# Below this, a time is that of the clock and of Python, and no model's.
_SHORTEST_NS = 10_000

_Turn = dict[str, float]
"""The mean of each series in one turn, in ns."""
_Round = tuple[int, _Turn, _Turn]
"""An input, the candidate's turn on it, and the other side's."""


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
        # Under load, a stream's second request is the first to meet the queue as it will stay.
        size, count = 1 if self.streams == 1 else 2 * self.streams, len(self.prompt_lengths)
        by_length = sorted(range(count), key=self.prompt_lengths.__getitem__)
        order = [by_length[rank] for rank in spread(count)]
        self._turns = {
            order[start]: [order[at % count] for at in range(start, start + size)]
            for start in range(0, count, size)
        }
        """The prompts that are sent together, under the first of them."""
        self.in_bursts = False
        """True once a side's tokens have come in bursts, which makes its `tpot` meaningless."""
        series = (WHOLE, "ttft", *(["tpot"] if self.max_tokens > 1 else []))
        self.totals = {name: Totals(dict.fromkeys(self._turns, 1)) for name in series}

    def warm_up(self, side: int, engine: Generator) -> None:
        # Preparing its prompts has warmed it up.
        engine.suspend()

    def side_by_side(self, engines: Mapping[int, Generator], pair: PairContext) -> dict[str, Pair]:
        end_s, inputs = self.clock() + min(2 * pair.load_s, pair.max_s), self._inputs()
        rounds: list[_Round] = []

        def take(each: int) -> None:
            order = in_turn(pair.number + len(rounds))
            turns = {side: self._turn(engines[side], self._turns[each]) for side in order}
            rounds.append((each, turns[CANDIDATE], turns[OTHER]))

        # A lone prompt is sent twice, so that each side goes first once.
        while not rounds or (not self.one_round and self.clock() < end_s):
            for each in inputs * (1 if self.one_round or len(inputs) > 1 else 2):
                take(each)
        while suspects := {
            at for name, each in self.totals.items() for at in each.suspects(_by_input(rounds, name))
        }:
            for each in sorted(suspects):
                take(each)
        return self._as_pairs(rounds)

    def one_at_a_time(self, load_alone: Callable[[int], Generator], pair: PairContext) -> dict[str, Pair]:
        inputs, turns = self._inputs(), {}
        inputs *= math.ceil(_ALTERNATED_ROUNDS / len(inputs))
        for side in in_turn(pair.number):
            engine = load_alone(side)
            turns[side] = [self._turn(engine, self._turns[each]) for each in inputs]
        return self._as_pairs(list(zip(inputs, turns[CANDIDATE], turns[OTHER], strict=True)))

    def _inputs(self) -> list[int]:
        return list(dict.fromkeys(at for each in self.totals.values() for at in each.inputs()))

    def _turn(self, engine: Generator, prompts: list[int]) -> _Turn:
        series = engine.time_tokens(prompts, self.streams, net=True)
        engine.suspend()
        self.in_bursts |= series["in_bursts"]
        series_ns = by_request(series, self.max_tokens) | {WHOLE: series["latencies_ns"]}
        return {name: max(_SHORTEST_NS, float(np.mean(each))) for name, each in series_ns.items()}

    def _as_pairs(self, rounds: Sequence[_Round]) -> dict[str, Pair]:
        pairs = {}
        for name, totals in self.totals.items():
            log_ratio, error = totals.estimate(by_input := _by_input(rounds, name))
            totals.add(by_input)
            pairs[name] = Pair(log_ratio, error, other_ms=totals.other_ms())
        return pairs


def _by_input(rounds: Sequence[_Round], series: str) -> ByInput:
    found: dict[int, list[Seen]] = {}
    for at, ours, theirs in rounds:
        seen = Seen(math.log(ours[series] / theirs[series]), theirs[series], ours[WHOLE] + theirs[WHOLE])
        found.setdefault(at, []).append(seen)
    return found
