"""The workload of a paired benchmark. It gives each pair of loads as many calls as are worth their time."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.measure.paired.pair import WHOLE, Pair, deviation, middle_mean
from pytest_infer.measure.paired.pairing import CANDIDATE, OTHER, PairContext
from pytest_infer.measure.paired.turns import Round, Side, Turns

_WARM_UP_FACTOR = 1.5
# A long second call is slow by up to this much for touching fresh memory. More means that it is compiling.
_SECOND_CALL_FACTOR = 1.75
_MAX_WARM_UP_TURNS = 50
# The first two are guesses for short and for long calls, until there are enough pairs to measure it.
_SHORT_BIAS, _LONG_BIAS, _MIN_BIAS, _PAIRS_FOR_BIAS = 0.015, 0.007, 0.0025, 8
_ALTERNATED_CALLS = 20
_CROWDED_WAIT_SHARE, _CROWDED_CALLS, _UNDISTURBED_PERCENT = 0.2, 40, 10


@dataclass
class Calls:
    """Calls on batches, which give the one series `WHOLE`. Each engine has made one call on each shape."""

    batches: int
    shapes: Sequence[int] = (0,)
    """One batch of each shape."""
    threads: int = 1
    computes_only: bool = False
    """True if both sides run on the CPU, and neither is expected to poll a clock or a device."""
    are_files: bool = False
    known_call_ns: float = 0.0
    """The candidate's typical call, if its first engine is loaded and warm already."""

    def __post_init__(self) -> None:
        self.calls_ns = [self.known_call_ns] * 2
        """Each side's typical call when it runs alone."""
        self._random = random.Random(0)
        self._batch_turns = count()
        self._turns: Turns | None = None
        self._alternating = False
        self._pairs: list[Pair] = []

    def warm_up(self, side: int, engine: Side) -> None:
        if engine.self_timed:
            return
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

    def side_by_side(self, engines: Mapping[int, Side], pair: PairContext) -> dict[str, Pair]:
        turns = self._turns or self._choose_turns(engines, may_slice=self.computes_only)
        waited_ns = self._waited_ns(engines)
        rounds: list[Round] = []
        batches: list[int] = []
        crowded = False
        while True:
            if self._enough(rounds, pair):
                if crowded or not (crowded := self._is_crowded(engines, rounds, waited_ns)):
                    return self._as_pair(rounds, batches, crowded=crowded)
                pair = replace(pair, min_calls=max(pair.min_calls, _CROWDED_CALLS))
                continue
            # Both sides get the same batch in a round, since batches may differ in cost.
            batches.append(self._next_batch(len(rounds)))
            # A short call on another shape must not pass for one that polls.
            alone_ns = self.calls_ns if batches[-1] == 0 or len(self.shapes) == 1 else [0.0, 0.0]
            taken = turns.take({side: engines[side] for side in self._order()}, batches[-1], alone_ns)
            if taken is None:
                truer = self._choose_turns(engines)
            else:
                rounds.append(taken)
                check = len(rounds) == turns.min_rounds and not engines[CANDIDATE].self_timed
                truer = turns.for_the_cache(rounds) if check else turns
            if truer is not turns:
                self._turns = turns = truer
                rounds, batches = [], []

    def one_at_a_time(self, load_alone: Callable[[int], Side], pair: PairContext) -> dict[str, Pair]:
        if not self._alternating:
            self._alternating, self._turns = True, None
        pair = replace(pair, min_calls=max(pair.min_calls, _ALTERNATED_CALLS))
        sides: dict[int, list[np.ndarray]] = {CANDIDATE: [], OTHER: []}
        batches: list[int] = []
        for position, side in enumerate(self._order()):
            engine = load_alone(side)
            turns = self._turns or self._choose_turns({side: engine})
            timed = sides[side]
            while len(timed) < len(batches) or not (position or self._filled(timed, turns, pair)):
                batches += [] if position else [self._next_batch(len(timed))]
                timed.append(turns.turn(engine, batches[len(timed)]))
        return self._as_pair(list(zip(sides[CANDIDATE], sides[OTHER], strict=True)), batches, crowded=False)

    def _as_pair(self, rounds: Sequence[Round], batches: Sequence[int], *, crowded: bool) -> dict[str, Pair]:
        """Sums up a pair's rounds. `crowded` means that other processes held up the engines' threads."""
        assert self._turns
        log_ratios = self._log_ratios(rounds)
        steady = (
            self.computes_only
            and self.are_files
            and self.threads == 1
            and min(self.calls_ns) >= LONG_CALL_NS
            and not self._alternating
            and (self._turns.slice_ns > 0 or len(rounds) > 2)
        )
        self._pairs.append(
            Pair(
                self._undisturbed_log_ratio(rounds, batches) if crowded else middle_mean(log_ratios),
                0.0 if crowded else deviation(log_ratios) / math.sqrt(len(rounds)),
                rounds,
                steady=steady,
            )
        )
        return {WHOLE: self._pairs[-1]}

    def _order(self) -> list[int]:
        return self._random.sample([CANDIDATE, OTHER], 2)

    def _choose_turns(self, engines: Mapping[int, Side], *, may_slice: bool = False) -> Turns:
        known_ns = [call_ns for call_ns in self.calls_ns if call_ns]
        tool = not known_ns or any(engine.self_timed for engine in engines.values())
        self._turns = Turns.for_tools() if tool else Turns.for_calls(known_ns, may_slice=may_slice)
        return self._turns

    def _next_batch(self, done: int) -> int:
        """Chooses a round's batch. A pair starts with one of each shape, since only some may have slowed."""
        if len(self.shapes) > 1 and done < len(self.shapes):
            return self.shapes[done]
        return next(self._batch_turns) % self.batches

    def _filled(self, side_ns: Sequence[np.ndarray], turns: Turns, pair: PairContext) -> bool:
        """True once one side's turns are as many as a pair needs at least."""
        if len(side_ns) < max(turns.min_rounds, len(self.shapes)):
            return False
        return len(side_ns) * turns.calls >= pair.min_calls or 2 * _seconds(side_ns) >= pair.max_s

    def _enough(self, rounds: Sequence[Round], pair: PairContext) -> bool:
        """True once a fresh pair of loads would tell more for its time than further calls on these."""
        assert self._turns
        if not self._filled([candidate_ns for candidate_ns, _ in rounds], self._turns, pair):
            return False
        timed_s = _seconds([side_ns for each in rounds for side_ns in each])
        noise = deviation(self._log_ratios(rounds)) ** 2 / len(rounds)
        return noise * pair.load_s <= self._bias() ** 2 * timed_s or timed_s >= min(
            2 * pair.load_s, pair.max_s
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

    def _waited_ns(self, engines: Mapping[int, Side]) -> list[int]:
        """Each side's waits for the CPU so far, where they cannot be taken off call by call."""
        if self.threads == 1 or max(self.calls_ns) >= LONG_CALL_NS or not min(self.calls_ns):
            return []
        waited_ns = []
        for side in (0, 1):
            waited_ns.append(engines[side].waited_ns())
            engines[side].suspend()
        return waited_ns

    def _is_crowded(
        self, engines: Mapping[int, Side], rounds: Sequence[Round], before_ns: Sequence[int]
    ) -> bool:
        if not before_ns:
            return False
        waited_ns = np.subtract(self._waited_ns(engines), before_ns)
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


def _seconds(turns_ns: Sequence[np.ndarray]) -> float:
    return sum(int(each.sum()) for each in turns_ns) / 1e9
