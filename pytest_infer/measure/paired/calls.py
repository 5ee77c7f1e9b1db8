"""The workload of a paired benchmark. It gives each pair of loads as many calls as are worth their time."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.measure.paired.pair import WHOLE, Pair, deviation, middle_mean
from pytest_infer.measure.paired.pairing import CANDIDATE, OTHER, PairContext
from pytest_infer.measure.paired.totals import ByInput, Seen, Totals
from pytest_infer.measure.paired.turns import Round, Side, Turns

_WARM_UP_FACTOR = 1.5
# A long second call is slow by up to this much for touching fresh memory. More means that it is compiling.
_SECOND_CALL_FACTOR = 1.75
_MAX_WARM_UP_TURNS = 50
# The first two are guesses for short and for long calls, until there are enough pairs to measure it.
_SHORT_BIAS, _LONG_BIAS, _MIN_BIAS, _PAIRS_FOR_BIAS = 0.015, 0.007, 0.0025, 8
_ALTERNATED_CALLS, _ALTERNATED_PASSES = 20, 3
_CROWDED_WAIT_SHARE, _CROWDED_CALLS, _UNDISTURBED_PERCENT = 0.2, 40, 10


@dataclass
class Calls:
    """Calls on batches, which give the one series `WHOLE`. Each engine has made one call on the first."""

    batches: int
    shapes: Sequence[int] = (0,)
    """One batch of each shape."""
    threads: int = 1
    computes_only: bool = False
    """True if both sides run on the CPU, and neither is expected to poll a clock or a device."""
    are_files: bool = False
    known_call_ns: float = 0.0
    """The candidate's typical call, if its first engine is loaded and warm already."""
    counts: Mapping[int, float] = field(default_factory=dict)
    """Where batches may differ in cost: those to time, each with how many it stands for."""

    def __post_init__(self) -> None:
        self.calls_ns = [self.known_call_ns] * 2
        """Each side's typical call when it runs alone."""
        self._random = random.Random(0)
        self._batch_turns = count()
        self._turns: Turns | None = None
        self._alternating = False
        self._pairs: list[Pair] = []
        self.totals = {WHOLE: Totals(self.counts)} if len(self.counts) > 1 else {}

    def warm_up(self, side: int, engine: Side) -> None:
        if engine.self_timed:
            return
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
        waited_ns, inputs = self._waited_ns(engines), self._inputs()
        rounds: list[Round] = []
        batches: list[int] = []
        repeats: list[tuple[int, Round]] = []
        crowded = False
        while True:
            is_whole_pass = bool(rounds) and not len(rounds) % max(1, len(inputs))
            by_input = self._by_input([*zip(batches, rounds, strict=True), *repeats]) if is_whole_pass else {}
            suspects = self.totals[WHOLE].suspects(by_input) if by_input else []
            if is_whole_pass and not suspects and self._enough(rounds, by_input, pair):
                if crowded or not (crowded := self._is_crowded(engines, rounds, waited_ns)):
                    return self._as_pair(rounds, batches, by_input, crowded=crowded)
                pair = replace(pair, min_calls=max(pair.min_calls, _CROWDED_CALLS))
                continue
            # Both sides get the same batch in a round, since batches may differ in cost.
            for batch in suspects or [self._next_batch(inputs, len(rounds))]:
                if (taken := self._round(engines, batch)) is None:
                    truer = self._choose_turns(engines)
                    break
                if suspects:
                    # These are kept apart, since they would make slow calls more common than they are.
                    repeats.append((batch, taken))
                else:
                    rounds, batches = [*rounds, taken], [*batches, batch]
            else:
                check = len(rounds) == turns.min_rounds and not (suspects or engines[CANDIDATE].self_timed)
                truer = turns.for_the_cache(rounds) if check else turns
            if truer is not turns:
                self._turns = turns = truer
                rounds, batches, repeats = [], [], []

    def _round(self, engines: Mapping[int, Side], batch: int) -> Round | None:
        assert self._turns
        is_first_shape = batch == 0 or len(self.shapes) == 1
        # Whole calls warm up a new shape by themselves.
        for engine in engines.values() if self._turns.slice_ns and not is_first_shape else ():
            engine.time_net(0, batch)
            engine.suspend()
        # A short call on another shape must not pass for one that polls.
        alone_ns = self.calls_ns if is_first_shape else [0.0, 0.0]
        return self._turns.take({side: engines[side] for side in self._order()}, batch, alone_ns)

    def one_at_a_time(self, load_alone: Callable[[int], Side], pair: PairContext) -> dict[str, Pair]:
        if not self._alternating:
            self._alternating, self._turns = True, None
        pair, inputs = replace(pair, min_calls=max(pair.min_calls, _ALTERNATED_CALLS)), self._inputs()
        sides: dict[int, list[np.ndarray]] = {CANDIDATE: [], OTHER: []}
        batches: list[int] = []
        for position, side in enumerate(self._order()):
            engine = load_alone(side)
            turns = self._turns or self._choose_turns({side: engine})
            timed = sides[side]
            # No input can be timed again later, so each gets enough turns for a median.
            while len(timed) < max(len(batches), _ALTERNATED_PASSES * len(inputs)) or not (
                position or self._filled(timed, turns, pair)
            ):
                batches += [] if position else [self._next_batch(inputs, len(timed))]
                timed.append(turns.turn(engine, batches[len(timed)]))
        rounds = list(zip(sides[CANDIDATE], sides[OTHER], strict=True))
        return self._as_pair(
            rounds, batches, self._by_input(zip(batches, rounds, strict=True)), crowded=False
        )

    def _inputs(self) -> list[int]:
        """The batches that the next pair must time. There are none where any stands for all."""
        return self.totals[WHOLE].inputs() if self.totals else []

    def _by_input(self, rounds: Iterable[tuple[int, Round]]) -> ByInput:
        found: dict[int, list[Seen]] = {}
        for batch, taken in rounds if self.totals else ():
            log_ratios = self._log_ratios([taken])
            other_ns = float(np.median(taken[OTHER][-log_ratios.size :]))
            found.setdefault(batch, []).append(Seen(middle_mean(log_ratios), other_ns, float(np.sum(taken))))
        return found

    def _estimate(self, rounds: Sequence[Round], by_input: ByInput) -> tuple[float, float]:
        """A pair's log ratio, and its standard error."""
        if by_input:
            return self.totals[WHOLE].estimate(by_input)
        log_ratios = self._log_ratios(rounds)
        return middle_mean(log_ratios), deviation(log_ratios) / math.sqrt(len(rounds))

    def _as_pair(
        self, rounds: Sequence[Round], batches: Sequence[int], by_input: ByInput, *, crowded: bool
    ) -> dict[str, Pair]:
        """Sums up a pair's rounds. `crowded` means that other processes held up the engines' threads."""
        assert self._turns
        steady = (
            self.computes_only
            and self.are_files
            and self.threads == 1
            and min(self.calls_ns) >= LONG_CALL_NS
            and not self._alternating
            and (self._turns.slice_ns > 0 or len(rounds) > 2)
        )
        if crowded:
            by_input, error = self._undisturbed(rounds, batches), 0.0
            log_ratio = self.totals[WHOLE].estimate(by_input)[0] if self.totals else by_input[0][0].log_ratio
        else:
            log_ratio, error = self._estimate(rounds, by_input)
        other_ms = float(np.median([taken[OTHER] for taken in rounds])) / 1e6
        if self.totals:
            self.totals[WHOLE].add(by_input)
            other_ms = self.totals[WHOLE].other_ms()
        self._pairs.append(Pair(log_ratio, error, rounds, steady=steady, other_ms=other_ms))
        return {WHOLE: self._pairs[-1]}

    def _order(self) -> list[int]:
        return self._random.sample([CANDIDATE, OTHER], 2)

    def _choose_turns(self, engines: Mapping[int, Side], *, may_slice: bool = False) -> Turns:
        known_ns = [call_ns for call_ns in self.calls_ns if call_ns]
        tool = not known_ns or any(engine.self_timed for engine in engines.values())
        self._turns = Turns.for_tools() if tool else Turns.for_calls(known_ns, may_slice=may_slice)
        return self._turns

    def _next_batch(self, inputs: Sequence[int], done: int) -> int:
        return inputs[done % len(inputs)] if inputs else next(self._batch_turns) % self.batches

    def _filled(self, side_ns: Sequence[np.ndarray], turns: Turns, pair: PairContext) -> bool:
        """True once one side's turns are as many as a pair needs at least."""
        if len(side_ns) < turns.min_rounds:
            return False
        return len(side_ns) * turns.calls >= pair.min_calls or 2 * _seconds(side_ns) >= pair.max_s

    def _enough(self, rounds: Sequence[Round], by_input: ByInput, pair: PairContext) -> bool:
        """True once a fresh pair of loads would tell more for its time than further calls on these."""
        assert self._turns
        if not self._filled([candidate_ns for candidate_ns, _ in rounds], self._turns, pair):
            return False
        timed_s = _seconds([side_ns for each in rounds for side_ns in each])
        noise = self._estimate(rounds, by_input)[1] ** 2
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

    def _undisturbed(self, rounds: Sequence[Round], batches: Sequence[int]) -> ByInput:
        """Compares each side's fastest calls, in which all its threads had their cores."""
        sides_ns, of_batch = np.array(rounds), np.array(batches) * bool(self.totals)
        fastest_ns = {
            batch: np.percentile(sides_ns[of_batch == batch], _UNDISTURBED_PERCENT, axis=(0, 2))
            for batch in set(of_batch.tolist())
        }
        return {
            batch: [Seen(math.log(ours / theirs), theirs)] for batch, (ours, theirs) in fastest_ns.items()
        }


def _seconds(turns_ns: Sequence[np.ndarray]) -> float:
    return sum(int(each.sum()) for each in turns_ns) / 1e9
