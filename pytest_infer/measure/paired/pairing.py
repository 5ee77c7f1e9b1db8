"""Loads two sides again and again, and gives each pair of loads as many calls as are worth their time."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.engine.client import NonFiniteOutput
from pytest_infer.errors import EngineCrashed, EngineError, OutOfMemory
from pytest_infer.measure.paired.pair import Pair, deviation, middle_mean
from pytest_infer.measure.paired.turns import Round, Side, Turns

# No pair spends more than this share of the time allowed on further calls.
PAIR_SHARE = 1 / 24
_WARM_UP_FACTOR = 1.5
# A long second call is slow by up to this much for touching fresh memory. More means that it is compiling.
_SECOND_CALL_FACTOR = 1.75
_MAX_WARM_UP_TURNS = 50
# The first two are guesses for short and for long calls, until there are enough pairs to measure it.
_SHORT_BIAS, _LONG_BIAS, _MIN_BIAS, _PAIRS_FOR_BIAS = 0.015, 0.007, 0.0025, 8
_ALTERNATED_CALLS = 20
_CROWDED_WAIT_SHARE, _CROWDED_CALLS, _UNDISTURBED_PERCENT = 0.2, 40, 10

Load = Callable[[], Side]
"""Gives a fresh engine, which has made one call on each shape and has its inputs prepared."""


@dataclass
class Pairing:
    """Call `pair()` for as long as the verdict is open, and then `close()`."""

    loads: tuple[Load, Load]
    """Today's side, then the other."""
    batches: int
    max_s: float
    clock: Callable[[], float] = time.monotonic
    shapes: Sequence[int] = (0,)
    """One batch of each shape."""
    threads: int = 1
    computes_only: bool = False
    """True if both sides run on the CPU, and neither is expected to poll a clock or a device."""
    are_files: bool = False
    loaded: tuple[Side, float] | None = None
    """Today's engine if it is loaded and warm, and its typical call in ns. It serves in the first pair."""
    alternating: bool = False
    """Set once the two engines have failed to run side by side."""
    engines: dict[int, Side] = field(default_factory=dict, init=False)
    """The last pair's engines, which stay loaded until the next pair. Today's is side 0."""

    def __post_init__(self) -> None:
        self.calls_ns = [self.loaded[1] if self.loaded else 0.0] * 2
        """Each side's typical call when it runs alone."""
        self._random = random.Random(0)
        self._batch_turns = count()
        self._open = ExitStack()
        self._loading_second = False
        self._turns: Turns | None = None
        self._start_s = self.clock()
        self._pairs: list[Pair] = []

    def pair(self, min_calls: int = 0) -> Pair:
        """Times a fresh pair of loads, with `min_calls` a side if time allows."""
        rounds, batches, crowded = self._rounds(min_calls)
        assert self._turns
        log_ratios = self._log_ratios(rounds)
        elapsed_s = self.clock() - self._start_s
        long_calls = min(self.calls_ns) >= LONG_CALL_NS
        self._pairs.append(
            Pair(
                self._undisturbed_log_ratio(rounds, batches) if crowded else middle_mean(log_ratios),
                0.0 if crowded else deviation(log_ratios) / math.sqrt(len(rounds)),
                rounds,
                elapsed_s,
                out_of_time=elapsed_s * (1 + 1 / (len(self._pairs) + 1)) > self.max_s,
                steady=self.computes_only
                and self.are_files
                and self.threads == 1
                and long_calls
                and not self.alternating
                and (self._turns.slice_ns > 0 or len(rounds) > 2),
            )
        )
        return self._pairs[-1]

    def close(self) -> None:
        self.engines = {}
        self._open.close()

    def _order(self) -> list[int]:
        return self._random.sample([0, 1], 2)

    def _rounds(self, min_calls: int) -> tuple[list[Round], list[int], bool]:
        """The rounds, the batch of each, and whether other processes crowded the engines' threads."""
        if not self.alternating:
            try:
                return self._interleaved(min_calls)
            except EngineError as error:
                if not is_lack_of_room(error, loading_second=self._loading_second):
                    raise
                self.alternating, self._turns = True, None
        return *self._alternated(max(min_calls, _ALTERNATED_CALLS)), False

    def _interleaved(self, min_calls: int) -> tuple[list[Round], list[int], bool]:
        start_s = self.clock()
        self.close()
        if self.loaded:
            self.engines[0], self.loaded = self.loaded[0], None
            self._open.callback(self.engines[0].close)
            self.engines[0].suspend()
        # Sides take it in turns to load first, in case the first or the second load is favoured.
        for side in sorted({0, 1} - self.engines.keys(), reverse=len(self._pairs) % 2 == 0):
            self._loading_second = bool(self.engines)
            self.engines[side] = self._warm(side)
        self._loading_second = False
        load_s = self.clock() - start_s
        turns = self._turns or self._choose_turns(self.engines[0], may_slice=self.computes_only)
        waited_ns = self._waited_ns()
        rounds: list[Round] = []
        batches: list[int] = []
        crowded = False
        while True:
            if self._enough(rounds, min_calls, load_s):
                if crowded or not (crowded := self._is_crowded(rounds, waited_ns)):
                    return rounds, batches, crowded
                min_calls = max(min_calls, _CROWDED_CALLS)
                continue
            # Both sides get the same batch in a round, since batches may differ in cost.
            batches.append(self._next_batch(len(rounds)))
            # A short call on another shape must not pass for one that polls.
            alone_ns = self.calls_ns if batches[-1] == 0 or len(self.shapes) == 1 else [0.0, 0.0]
            taken = turns.take({side: self.engines[side] for side in self._order()}, batches[-1], alone_ns)
            if taken is None:
                truer = self._choose_turns(self.engines[0])
            else:
                rounds.append(taken)
                check = len(rounds) == turns.min_rounds and not self.engines[0].self_timed
                truer = turns.for_the_cache(rounds) if check else turns
            if truer is not turns:
                self._turns = turns = truer
                rounds, batches = [], []

    def _alternated(self, min_calls: int) -> tuple[list[Round], list[int]]:
        sides: dict[int, list[np.ndarray]] = {0: [], 1: []}
        batches: list[int] = []
        for position, side in enumerate(self._order()):
            self.close()
            engine = self._warm(side)
            turns = self._turns or self._choose_turns(engine)
            timed = sides[side]
            while len(timed) < len(batches) or not (position or self._filled(timed, turns, min_calls)):
                batches += [] if position else [self._next_batch(len(timed))]
                timed.append(turns.turn(engine, batches[len(timed)]))
        self.close()
        return list(zip(sides[0], sides[1], strict=True)), batches

    def _warm(self, side: int) -> Side:
        engine = self.loads[side]()
        self._open.callback(engine.close)
        if engine.self_timed:
            return engine
        # The second call on each shape is slow too.
        for batch in self.shapes if len(self.shapes) > 1 else ():
            engine.time_net(1, batch)
        previous_ns = math.inf
        for _ in range(_MAX_WARM_UP_TURNS):
            call_ns = max(1000, min(engine.time_net(min(self._turns.calls, 4) if self._turns else 1, 0)))
            if LONG_CALL_NS <= call_ns <= _SECOND_CALL_FACTOR * self.calls_ns[side]:
                call_ns = min(call_ns, round(self.calls_ns[side]))
                break
            if previous_ns <= _WARM_UP_FACTOR * call_ns:
                break
            previous_ns = call_ns
        self.calls_ns[side] = call_ns
        engine.suspend()
        return engine

    def _choose_turns(self, engine: Side, *, may_slice: bool = False) -> Turns:
        known_ns = [call_ns for call_ns in self.calls_ns if call_ns]
        tool = engine.self_timed or not known_ns or any(each.self_timed for each in self.engines.values())
        self._turns = Turns.for_tools() if tool else Turns.for_calls(known_ns, may_slice=may_slice)
        return self._turns

    def _next_batch(self, done: int) -> int:
        """Each pair starts with a batch of each shape, since a slowdown may be that of some shapes only."""
        if len(self.shapes) > 1 and done < len(self.shapes):
            return self.shapes[done]
        return next(self._batch_turns) % self.batches

    def _filled(self, side_ns: Sequence[np.ndarray], turns: Turns, min_calls: int) -> bool:
        """True once one side's turns are as many as a pair needs at least."""
        if len(side_ns) < max(turns.min_rounds, len(self.shapes)):
            return False
        return len(side_ns) * turns.calls >= min_calls or 2 * _seconds(side_ns) >= self.max_s * PAIR_SHARE

    def _enough(self, rounds: Sequence[Round], min_calls: int, load_s: float) -> bool:
        """True once a fresh pair of loads would tell more for its time than further calls on these."""
        assert self._turns
        if not self._filled([today_ns for today_ns, _ in rounds], self._turns, min_calls):
            return False
        timed_s = _seconds([side_ns for each in rounds for side_ns in each])
        noise = deviation(self._log_ratios(rounds)) ** 2 / len(rounds)
        return noise * load_s <= self._bias() ** 2 * timed_s or timed_s >= min(
            2 * load_s, self.max_s * PAIR_SHARE
        )

    def _bias(self) -> float:
        """How much pairs differ beyond what the noise of their calls explains."""
        if len(self._pairs) < _PAIRS_FOR_BIAS:
            return _LONG_BIAS if min(self.calls_ns) >= LONG_CALL_NS else _SHORT_BIAS
        spread = deviation([pair.log_ratio for pair in self._pairs])
        noise = float(np.median([pair.error for pair in self._pairs]))
        return math.sqrt(max(spread**2 - noise**2, _MIN_BIAS**2))

    def _log_ratios(self, rounds: Sequence[Round]) -> np.ndarray:
        assert self._turns
        sides_ns = np.array(rounds)
        warm_ns = sides_ns[..., min(self._turns.cold_calls, sides_ns.shape[-1] - 1) :]
        return np.asarray(np.log(warm_ns[:, 0] / warm_ns[:, 1]))

    def _waited_ns(self) -> list[int]:
        """Only for short calls on several threads, from which waits cannot be taken off call by call."""
        if self.threads == 1 or max(self.calls_ns) >= LONG_CALL_NS or not min(self.calls_ns):
            return []
        waited_ns = []
        for side in (0, 1):
            waited_ns.append(self.engines[side].waited_ns())
            self.engines[side].suspend()
        return waited_ns

    def _is_crowded(self, rounds: Sequence[Round], before_ns: Sequence[int]) -> bool:
        if not before_ns:
            return False
        waited_ns = np.subtract(self._waited_ns(), before_ns)
        return bool((waited_ns > _CROWDED_WAIT_SHARE * np.array(rounds).sum(axis=(0, 2))).all())

    def _undisturbed_log_ratio(self, rounds: Sequence[Round], batches: Sequence[int]) -> float:
        """Compares each side's fastest calls, in which all its threads had their cores."""
        sides_ns, of_batch = np.array(rounds), np.array(batches)
        if len(self.shapes) == 1:
            of_batch[:] = 0
        fastest_ns = np.array(
            [
                np.percentile(sides_ns[of_batch == batch], _UNDISTURBED_PERCENT, axis=(0, 2))
                for batch in set(of_batch)
            ]
        )
        return middle_mean(np.log(fastest_ns[:, 0] / fastest_ns[:, 1]))


def is_lack_of_room(error: EngineError, *, loading_second: bool) -> bool:
    """Two engines may not fit in memory, and a device that holds one at a time refuses the second.

    Any other fault is the model's, even if it would not recur.
    """
    refused = loading_second and not isinstance(error, EngineCrashed | NonFiniteOutput)
    return refused or isinstance(error, OutOfMemory)


def _seconds(turns_ns: Sequence[np.ndarray]) -> float:
    return sum(int(each.sum()) for each in turns_ns) / 1e9
