"""The workloads of a benchmark under load, and of a capacity. In a round, both sides get the same queries."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pytest_infer.child.queries import Queries, QuerySeries
from pytest_infer.measure.arrivals import random_arrivals
from pytest_infer.measure.capacity import Bound, Queue, Sends
from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.measure.paired.pairing import CANDIDATE, OTHER, PairContext, Suspendable, in_turn

MEAN = "mean"
"""The series of the mean latency, which sees queries that the median does not."""
_TURN_S, _QUERIES_A_STREAM, _FEWEST_ARRIVALS = 0.1, 4, 6
_FEWEST_ROUNDS, _FEWEST_SLOW_ROUNDS, _SLOW_TURN_S = 4, 2, 0.4
_ALONE = 3

_Turn = Sequence[QuerySeries]


class Server(Sends, Suspendable, Protocol):
    """What pairing needs of a loaded engine whose batches are prepared."""


@dataclass
class UnderLoad(ABC):
    """Each pair of loads gets every batch, so its figures are those of the total time."""

    batches: int
    streams: int
    per_s: float
    """The queries a second that are expected, which sets the length of a turn."""
    least_s: float = field(default=0, kw_only=True)
    """How long each load is timed at least. A service may pause only once it has run for a while."""

    def warm_up(self, side: int, engine: Server) -> None:
        # This opens the streams, and lets a server start the threads that it needs for them.
        for queries in self._turn(0, self._size):
            engine.time_queries(Queries(queries.batches, queries.streams, _sooner(queries.arrivals_s)))
        engine.suspend()

    def side_by_side(self, engines: Mapping[int, Server], pair: PairContext) -> dict[str, Pair]:
        turns: dict[int, list[_Turn]] = {CANDIDATE: [], OTHER: []}
        for number, queries in enumerate(self._rounds(pair)):
            for side in in_turn(pair.number + number):
                turns[side].append([engines[side].time_queries(each) for each in queries])
                engines[side].suspend()
        return self._as_pairs(turns)

    def one_at_a_time(self, load_alone: Callable[[int], Server], pair: PairContext) -> dict[str, Pair]:
        turns: dict[int, list[_Turn]] = {}
        for side in in_turn(pair.number):
            engine = load_alone(side)
            turns[side] = [[engine.time_queries(each) for each in queries] for queries in self._rounds(pair)]
        return self._as_pairs(turns)

    @property
    def _size(self) -> int:
        """The queries of one turn. Streams that start together need a few each to settle."""
        return max(_QUERIES_A_STREAM * self.streams, round(_TURN_S * self.per_s))

    def _rounds(self, pair: PairContext) -> list[Sequence[Queries]]:
        size = self._size
        fewest = _FEWEST_ROUNDS if size / self.per_s < _SLOW_TURN_S else _FEWEST_SLOW_ROUNDS
        count = max(fewest, 2 * math.ceil(max(self.batches, self.least_s * self.per_s) / size / 2))
        return [self._turn(pair.number * count + number, size) for number in range(count)]

    def _batches(self, number: int, size: int) -> list[int]:
        return [(number * size + query) % self.batches for query in range(size)]

    @abstractmethod
    def _turn(self, number: int, size: int) -> Sequence[Queries]: ...

    @abstractmethod
    def _times(self, turns: Sequence[_Turn]) -> dict[str, float]:
        """One side's figure in each series, of which less is better."""

    def _times_ms(self, turns: Sequence[_Turn]) -> dict[str, float]:
        """Those figures as times of one query, where they are measured."""
        return {}

    def _as_pairs(self, turns: Mapping[int, list[_Turn]]) -> dict[str, Pair]:
        def log_ratios(left_out: int) -> dict[str, float]:
            ours, theirs = (
                self._times([turn for at, turn in enumerate(turns[side]) if at != left_out])
                for side in (CANDIDATE, OTHER)
            )
            return {name: math.log(ours[name] / theirs[name]) for name in ours}

        # The jackknife gives the standard error.
        parts = [log_ratios(at) for at in range(len(turns[CANDIDATE]))]
        others_ms = self._times_ms(turns[OTHER])
        return {
            name: Pair(
                whole,
                float(np.std([each[name] for each in parts])) * math.sqrt(len(parts) - 1),
                other_ms=others_ms.get(name),
            )
            for name, whole in log_ratios(-1).items()
        }


class Throughput(UnderLoad):
    """Each stream calls again as soon as it is answered."""

    def _turn(self, number: int, size: int) -> Sequence[Queries]:
        return [Queries(self._batches(number, size), self.streams)]

    def _times(self, turns: Sequence[_Turn]) -> dict[str, float]:
        return {WHOLE: sum(turn[0]["wall_s"] for turn in turns)}

    def _times_ms(self, turns: Sequence[_Turn]) -> dict[str, float]:
        return {WHOLE: self._times(turns)[WHOLE] * 1e3 / (self._size * len(turns))}


class Arrivals(UnderLoad):
    """Queries arrive at random, `per_s` a second, and at the same moments on both sides."""

    @property
    def _size(self) -> int:
        return max(_FEWEST_ARRIVALS, round(2 * _TURN_S * self.per_s))

    def _turn(self, number: int, size: int) -> Sequence[Queries]:
        arrivals_s = random_arrivals(size, number) / self.per_s
        return [Queries(self._batches(number, size), self.streams, (arrivals_s - arrivals_s[0]).tolist())]

    def _times(self, turns: Sequence[_Turn]) -> dict[str, float]:
        latencies_ns = np.concatenate([turn[0]["latencies_ns"] for turn in turns])
        return {WHOLE: float(np.median(latencies_ns)), MEAN: float(latencies_ns.mean())}

    def _times_ms(self, turns: Sequence[_Turn]) -> dict[str, float]:
        return {name: time_ns / 1e6 for name, time_ns in self._times(turns).items()}


@dataclass
class Capacities(UnderLoad):
    """A search takes too long to repeat, so this times what decides it: throughput, and a lone query."""

    bound: Bound

    def _turn(self, number: int, size: int) -> Sequence[Queries]:
        return [Queries(self._batches(number, size), self.streams), Queries(self._batches(number, _ALONE), 1)]

    def _times(self, turns: Sequence[_Turn]) -> dict[str, float]:
        highest_per_s = self._size * len(turns) / sum(turn[0]["wall_s"] for turn in turns)
        alone_ms = float(np.median([turn[1]["latencies_ns"] for turn in turns])) / 1e6
        return {WHOLE: 1 / Queue(highest_per_s, alone_ms).rate_for(self.bound, self.bound.queries_needed)}


def _sooner(arrivals_s: Sequence[float] | None) -> list[float] | None:
    """A warm-up need not wait through the gaps of a low rate."""
    return (
        None if arrivals_s is None else [each * min(1, 2 * _TURN_S / arrivals_s[-1]) for each in arrivals_s]
    )
