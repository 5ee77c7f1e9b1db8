"""The change in the total time of inputs that may differ in cost, and may have slowed by different amounts.

Each input gets a ratio of its own, and counts by its time. The first pair of loads times every input. If that
is slow, a later pair times only some, in rotation, and takes the rest to have moved as those did.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np

from pytest_infer.measure.paired.pair import deviation, middle_mean

_PASS_NS = 500_000_000
_FEWEST_INPUTS, _FEWEST_STRATA, _MOST_STRATA = 4, 4, 16
# An input that stands this far from the others, and moves the total by this much, is timed again.
_STANDS_OUT, _MATTERS, _CONFIRMING_ROUNDS = 0.1, 0.004, 3
_ALIKE_FACTOR = 1.5
_FEWEST_REPEATS = 3


class Seen(NamedTuple):
    """What one round showed of one input."""

    log_ratio: float
    other_ns: float
    """The baseline's time."""
    spent_ns: float = 0


class SlowerInput(NamedTuple):
    position: int
    before_ms: float
    after_ms: float


ByInput = Mapping[int, Sequence[Seen]]


class Totals:
    """For each pair: time `inputs()`, time the `suspects` again until there are none, and `add` the pair."""

    def __init__(self, counts: Mapping[int, float]) -> None:
        """`counts` says how many of the dataset's inputs each one stands for."""
        self._counts = dict(counts)
        self._first: dict[int, Seen] = {}
        self._pairs: defaultdict[int, list[Seen]] = defaultdict(list)
        self._rotation = cycle(self._counts)

    def inputs(self) -> list[int]:
        pass_ns = sum(each.spent_ns for each in self._first.values())
        if pass_ns <= 2 * _PASS_NS:
            return list(self._counts)
        usual, shares = (
            middle_mean([each.log_ratio for each in self._first.values()]),
            self._shares(self._first),
        )
        excess = {
            at: shares[at] * abs(math.expm1(each.log_ratio - usual)) for at, each in self._first.items()
        }
        # What decides the verdict is never only remembered.
        decisive = sorted((at for at in excess if excess[at] > _MATTERS), key=excess.__getitem__)[
            -_FEWEST_INPUTS:
        ]
        count = max(_FEWEST_INPUTS, round(len(self._counts) * _PASS_NS / pass_ns))
        return list(dict.fromkeys([*islice(self._rotation, count), *decisive]))

    def suspects(self, rounds: ByInput) -> list[int]:
        """The inputs whose ratio a stall may have made, on either side."""
        seen = _medians(rounds)
        surprises = {at: each.log_ratio - self._remembered(at) for at, each in seen.items()}
        usual, shares = middle_mean(list(surprises.values())), self._shares(self._first | seen)

        def is_open(at: int) -> bool:
            ratios = [each.log_ratio for each in rounds[at]]
            return len(ratios) == 1 or (len(ratios) < _CONFIRMING_ROUNDS and np.ptp(ratios) > _STANDS_OUT)

        return [
            at
            for at, surprise in surprises.items()
            if abs(surprise - usual) > _STANDS_OUT
            and shares[at] * abs(math.expm1(surprise - usual)) > _MATTERS
            and is_open(at)
        ]

    def estimate(self, rounds: ByInput) -> tuple[float, float]:
        """The log of the candidate's total over the baseline's, and the standard error of that."""
        seen = _medians(rounds)
        surprises = [each.log_ratio - self._remembered(at) for at, each in seen.items()]
        shift = middle_mean(surprises)
        whole = {
            at: each._replace(log_ratio=each.log_ratio + shift) for at, each in self._first.items()
        } | seen
        parts = {at: share * math.exp(whole[at].log_ratio) for at, share in self._shares(whole).items()}
        total, noise = sum(parts.values()), deviation(surprises)
        steps = [b.log_ratio - a.log_ratio for each in rounds.values() for a, b in pairwise(each)]
        if len(steps) >= _FEWEST_REPEATS:
            # Inputs that really differ are no noise, and only their repeats can tell.
            noise = min(noise or math.inf, deviation(steps) / math.sqrt(2))
        measured = sum(parts[at] ** 2 / len(rounds[at]) for at in seen)
        remembered = sum(parts[at] for at in whole.keys() - seen.keys()) ** 2 / len(seen)
        return math.log(total), noise * math.sqrt(measured + remembered) / total

    def add(self, rounds: ByInput) -> None:
        seen = _medians(rounds)
        self._first = self._first or seen
        for at, each in seen.items():
            self._pairs[at].append(each)

    def other_ms(self) -> float:
        """The baseline's mean time for one input of the dataset, in the pairs so far."""
        seen = _medians(self._pairs)
        return (
            float(
                np.average(
                    [each.other_ns for each in seen.values()], weights=[self._counts[at] for at in seen]
                )
            )
            / 1e6
        )

    def slower(self) -> list[SlowerInput]:
        """The inputs that got slower, with the most time lost first. It is empty if nearly all did."""
        seen = _medians(self._pairs)
        shares = self._shares(seen)
        total = sum(shares[at] * math.expm1(each.log_ratio) for at, each in seen.items())
        slow = [at for at, each in seen.items() if math.expm1(each.log_ratio) > total / 2]
        if total <= 0 or sum(map(self._counts.__getitem__, slow)) > 0.7 * sum(self._counts.values()):
            return []
        slow.sort(key=lambda at: -shares[at] * math.expm1(seen[at].log_ratio))
        times_ms = ((at, seen[at].other_ns / 1e6) for at in slow)
        return [SlowerInput(at, ms, ms * math.exp(seen[at].log_ratio)) for at, ms in times_ms]

    def _remembered(self, at: int) -> float:
        return self._first[at].log_ratio if at in self._first else 0.0

    def _shares(self, seen: Mapping[int, Seen]) -> dict[int, float]:
        """Each input's part of the baseline's total time."""
        times_ns = {at: self._counts[at] * each.other_ns for at, each in seen.items()}
        return {
            at: time_ns / sum_ns for sum_ns in [sum(times_ns.values())] for at, time_ns in times_ns.items()
        }


def _medians(rounds: ByInput) -> dict[int, Seen]:
    return {at: Seen(*np.median(each, axis=0).tolist()) for at, each in rounds.items()}


def strata(
    latencies_ns: Sequence[int], order: tuple[int, int], shapes: Sequence[Hashable]
) -> dict[int, float]:
    """Chooses the batches to pair, from a benchmark's own calls, with how many batches each stands for.

    `order` is as `RawTimings.cycle`. Batches of one shape that took about as long share one of them.
    """
    first, count = order
    calls_ns = np.asarray(latencies_ns)
    own_ns = ((batch, calls_ns[(batch - first) % count :: count]) for batch in range(len(shapes)))
    times_ns = {batch: float(np.median(each)) for batch, each in own_ns if len(each)}
    if not times_ns:
        return {}
    most = min(max(_FEWEST_STRATA, _PASS_NS / 2 / np.mean(list(times_ns.values()))), _MOST_STRATA)
    room_ns = sum(times_ns.values()) / most
    groups: defaultdict[Hashable, list[list[int]]] = defaultdict(list)
    for batch in sorted(times_ns, key=lambda batch: -times_ns[batch]):
        last = (groups[shapes[batch]] or [[]])[-1]
        if (
            last
            and sum(map(times_ns.__getitem__, last)) < room_ns
            and times_ns[last[0]] < _ALIKE_FACTOR * times_ns[batch]
        ):
            last.append(batch)
        else:
            groups[shapes[batch]].append([batch])
    return dict(sorted((each[len(each) // 2], len(each)) for found in groups.values() for each in found))
