"""Judges `p99_ms` and `mean_ms`, which stalls move and the typical call does not show."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pytest_infer.measure.paired.pair import Pair
from pytest_infer.measure.paired.stalls import Tail
from pytest_infer.measure.timing import Latencies, percentile
from pytest_infer.results.schema import Verdict

# Each is a guess at the candidate's share of the slowest turns, if its tail is worse.
_BETS = np.array([0.65, 0.8, 0.98])
# Chance gives such odds once in this many tries, however often they are looked at.
_RED_ODDS, _BOUND_ODDS = 7000, 40
# Lower odds do where the other side has had time for this many of the candidate's stalls, and has had none.
_UNANSWERED_ODDS, _UNANSWERED_STALLS = 150, 11
_BOUND_STEPS = 12
# One bad load must not decide alone. Within a tight tolerance, its own speed makes all its turns look slow.
_TURNS_A_PAIR, _TIGHT_TURNS_A_PAIR, _TIGHT_TOLERANCE = 6, 2, 0.25
# A burst of noise slows the calls of a turn together, so they count as one, up to this many.
_TURN_CALLS = 12
_STALLS_A_PAIR, _STALLS_TO_CLEAR, _AMPLE = 4, 7, 4
_CALLS_FOR_P99, _CALLS_FOR_A_HICCUP = 101, 30


@dataclass(frozen=True)
class TailFinding:
    """What the pairs showed about one metric of the tail."""

    verdict: Verdict
    ratio: float
    low: float | None
    """The ratio is at least this, where the pairs show that it is above 1."""
    pairs: int
    calls: int
    """How many of the candidate's calls were looked at for stalls."""
    other_ms: float


class TailTrial:
    """Pools the calls of all pairs. `own` is what the candidate showed alone.

    If both sides had the same tail, the slowest turns would fall to either side as a coin does. The verdict
    is red once so many are the candidate's that chance is ruled out.
    """

    def __init__(self, metric: str, tolerance: float, own: Tail) -> None:
        self.verdict: Verdict = "inconclusive"
        self._is_mean = metric == "mean_ms"
        self._allowed = 1 + tolerance
        self._own = own
        self._turns_a_pair = _TURNS_A_PAIR if tolerance >= _TIGHT_TOLERANCE else _TIGHT_TURNS_A_PAIR
        self._sides_ns: list[Latencies] = [np.empty(0, np.int64)] * 2
        self._slowest_ns: list[np.ndarray] = []
        self._pair_ratios: list[float] = []
        self._ratio = 1.0
        self._last_calls = 0
        self._lengthening = False
        self._calls_to_clear = min(_STALLS_TO_CLEAR, 2 + own.calls // own.spacing) * own.spacing

    @property
    def calls_wanted(self) -> int:
        """The calls a side that the next pair should have."""
        calls = len(self._sides_ns[0])
        if self.verdict != "inconclusive":
            return 0
        if self._own.factor > self._allowed:
            if self._lengthening:
                return max(self._calls_to_clear, self._last_calls * 3 // 2)
            # Pairs are shorter where a verdict is due, so that they do not overshoot it.
            left = _UNANSWERED_STALLS - calls / self._own.spacing
            stalls = (
                min(_STALLS_A_PAIR, max(left, _STALLS_A_PAIR / 2))
                if left > -_STALLS_A_PAIR
                else _STALLS_A_PAIR
            )
            return math.ceil(stalls * self._own.spacing)
        # Among fewer than a hundred calls, p99 is the slowest one, which a single hiccup decides.
        return min(calls, _CALLS_FOR_P99)

    def add(self, pair: Pair) -> None:
        turns_ns = np.array(pair.turns)
        sides_ns = [turns_ns[:, side].ravel() for side in (0, 1)]
        self._sides_ns = [np.concatenate(each) for each in zip(self._sides_ns, sides_ns, strict=True)]
        parts = np.array_split(turns_ns, math.ceil(turns_ns.shape[-1] / _TURN_CALLS), axis=-1)
        self._slowest_ns.append(np.concatenate([part.max(axis=-1) for part in parts]))
        self._last_calls = len(sides_ns[0])
        self._pair_ratios.append(self._value(sides_ns[0]) / self._value(sides_ns[1]))
        self._ratio = self._value(self._sides_ns[0]) / self._value(self._sides_ns[1])
        # A pair that missed the candidate's stalls was too short for them.
        self._lengthening |= self._ratio <= self._allowed
        if self._ratio > self._allowed >= self._own.factor:
            self._forgive_a_lone_hiccup(pair)
        if self._ratio > self._allowed:
            needed = _UNANSWERED_ODDS if self._is_unanswered() else _RED_ODDS
            self.verdict = "regressed" if self._odds(self._allowed) >= needed else "inconclusive"
        else:
            self.verdict = "ok" if pair.out_of_time or self._is_clear() else "inconclusive"

    def finding(self) -> TailFinding:
        scales = np.geomspace(self._ratio, 1, _BOUND_STEPS)[:-1] if self._ratio > 1 else ()
        low = next((float(scale) for scale in scales if self._odds(scale) >= _BOUND_ODDS), None)
        calls = len(self._sides_ns[0]) + self._own.calls
        return TailFinding(
            self.verdict,
            self._ratio,
            low,
            len(self._pair_ratios),
            calls,
            self._value(self._sides_ns[1]) / 1e6,
        )

    def _value(self, latencies_ns: Latencies) -> float:
        return float(latencies_ns.mean()) if self._is_mean else percentile(latencies_ns, 99)

    def _forgive_a_lone_hiccup(self, pair: Pair) -> None:
        """A slow model may never make the hundred calls that it takes for p99 to leave one call out."""
        candidate_ns, other_ns = self._sides_ns
        if len(candidate_ns) >= (2 if pair.out_of_time else _CALLS_FOR_A_HICCUP):
            ratio = self._value(np.sort(candidate_ns)[:-1]) / self._value(other_ns)
            self._ratio = ratio if ratio <= self._allowed else self._ratio

    def _is_unanswered(self) -> bool:
        """If the machine caused the stalls that the candidate had alone, the other side has some too."""
        candidate_ns, other_ns = self._sides_ns
        own = self._own
        if own.factor <= self._allowed or min(own.calls, len(other_ns)) < _UNANSWERED_STALLS * own.spacing:
            return False
        return int(other_ns.max()) * self._allowed < percentile(candidate_ns, 99)

    def _is_clear(self) -> bool:
        """False while the pairs may simply not have met the stalls that the candidate had alone."""
        candidate_ns, other_ns = self._sides_ns
        # The other side's slowest call is left out, since one hiccup would excuse any stall.
        theirs_ns = self._value(np.sort(other_ns)[: max(1, len(other_ns) - 1)])
        ours_ns = self._own.factor * percentile(candidate_ns, 50)
        if ours_ns <= self._allowed * max(theirs_ns, percentile(other_ns, 50)):
            return True
        # Stalls may come only late in a load, so it takes one long pair, or else many short ones.
        if len(candidate_ns) >= _AMPLE * self._calls_to_clear:
            return True
        ratio = max(self._ratio, self._pair_ratios[-1])
        return self._last_calls >= self._calls_to_clear and ratio <= math.sqrt(self._allowed)

    def _odds(self, scale: float) -> float:
        """The odds against the candidate's tail being no more than `scale` times the other side's."""
        ranked = []
        for slowest_ns in self._slowest_ns:
            turns = [
                (max(ours / scale, theirs), ours / scale > theirs) for ours, theirs in slowest_ns.tolist()
            ]
            ranked += sorted(turns, reverse=True)[: self._turns_a_pair]
        by_turn = _best_odds(ours for _, ours in sorted(ranked, reverse=True))
        # Stalls that are more frequent, and equally long, do not stand out by turn. Whole pairs show them.
        return max(by_turn, _best_odds(ratio > scale for ratio in self._pair_ratios))


def _best_odds(are_candidates: Iterable[bool]) -> float:
    """The most that a gambler who bets on the candidate, at even odds, would have had at any point."""
    wins = np.fromiter(are_candidates, bool)[:, None]
    log_wealth = np.cumsum(np.log(2 * np.where(wins, _BETS, 1 - _BETS)), axis=0)
    return float(np.exp(np.minimum(log_wealth, 100)).mean(axis=1).max())
