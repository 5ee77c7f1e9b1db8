"""How two engines share a device, so that both meet the same machine and each runs as it would alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Protocol

import numpy as np

from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.measure.timing import Latencies

# A shared machine's speed changes within milliseconds, so short calls take turns that often.
_TURN_NS = 1_500_000
# A model that lives in the cache takes about half of this to win it back from the other side.
_LONG_TURN_NS = 60_000_000
_REFILL_NS, _REFILL_SHARE = 500_000, 0.1
_SLICES, _MAX_SLICE_NS = 8, 100_000_000
# A call that polls a clock or a device goes on while it is suspended, and so computes for half as long.
_POLLING_SHARE = 0.6
_TOOL_CALLS = 24
_MIN_ROUNDS, _MIN_SLOW_ROUNDS, _SLOW_CALL_NS = 4, 2, 250_000_000
_MIN_SLICES = 6


class Side(Protocol):
    """What pairing needs of a loaded engine."""

    self_timed: bool

    def time_net(self, calls: int, batch: int) -> list[int]: ...

    def time_in_slices(self, batch: int, slice_s: float) -> Iterator[tuple[int, int] | None]: ...

    def waited_ns(self) -> int: ...

    def suspend(self) -> None: ...

    def close(self) -> None: ...


Round = tuple[Latencies, Latencies]
"""The calls of one turn each, in ns: the candidate's, then the other side's."""


@dataclass(frozen=True)
class Turns:
    """The length of a turn. Get one from `for_calls`, and time a round with `take`."""

    calls: int
    cold_calls: int
    """How many calls at a turn's start find the caches cold, and so say nothing of the typical call."""
    min_rounds: int = _MIN_ROUNDS
    slice_ns: int = 0
    """If not 0, a turn is this much of a call, and the call's CPU time is what counts."""

    @classmethod
    def for_calls(cls, calls_ns: Sequence[float], *, may_slice: bool = False) -> Turns:
        """`calls_ns` has each side's typical call."""
        shortest_ns, longest_ns = min(calls_ns), max(calls_ns)
        if shortest_ns < LONG_CALL_NS:
            return cls(math.ceil(_TURN_NS / longest_ns) + 1, 1)
        if may_slice and shortest_ns >= 2 * LONG_CALL_NS:
            slice_ns = min(max(LONG_CALL_NS, int(shortest_ns / _SLICES)), _MAX_SLICE_NS)
            return cls(1, 0, math.ceil(_MIN_SLICES * slice_ns / shortest_ns), slice_ns)
        return cls(1, 0, _MIN_ROUNDS if longest_ns < _SLOW_CALL_NS else _MIN_SLOW_ROUNDS)

    @classmethod
    def for_tools(cls) -> Turns:
        """A vendor's tool warms itself up, and starts too slowly for short turns."""
        return cls(_TOOL_CALLS, 1, _MIN_SLOW_ROUNDS)

    def for_the_cache(self, rounds: Sequence[Round]) -> Turns:
        """Longer turns if these rounds show that a side takes long to refill the caches, else these."""
        if self.cold_calls != 1 or len(rounds) < _MIN_ROUNDS:
            return self
        sides_ns = np.array(rounds)
        refill_ns = np.median(sides_ns[..., 0] - sides_ns[..., -1], axis=0)
        call_ns = np.median(sides_ns[..., -1], axis=0)
        calls = math.ceil(_LONG_TURN_NS / call_ns.max())
        if calls <= self.calls or (refill_ns < np.maximum(_REFILL_NS, _REFILL_SHARE * call_ns)).all():
            return self
        return Turns(calls, calls // 2, _MIN_SLOW_ROUNDS)

    def take(self, engines: Mapping[int, Side], batch: int, alone_ns: Sequence[float]) -> Round | None:
        """One round, in the order of `engines`. It is None if a side cannot be timed in slices truly."""
        if self.slice_ns:
            return self._in_slices(engines, batch, alone_ns)
        latencies_ns = {}
        for side, engine in engines.items():
            latencies_ns[side] = self.turn(engine, batch)
            engine.suspend()
        return latencies_ns[0], latencies_ns[1]

    def turn(self, engine: Side, batch: int) -> Latencies:
        """If a tool makes fewer calls than it was asked for, those stand for the rest."""
        return np.resize(np.maximum(engine.time_net(self.calls, batch), 1), self.calls)

    def _in_slices(self, engines: Mapping[int, Side], batch: int, alone_ns: Sequence[float]) -> Round | None:
        calls = [engine.time_in_slices(batch, self.slice_ns / 1e9) for engine in engines.values()]
        used_ns = {}
        for slices, ended in enumerate(zip_longest(*calls)):
            for side, usage in zip(engines, ended, strict=True):
                # Each suspension counts as a switch, which also shows that this system counts them.
                # A further one is a sleep or a wait, which CPU time would not see.
                if (
                    usage
                    and slices // 2 <= usage[1] <= slices
                    and usage[0] >= _POLLING_SHARE * alone_ns[side]
                ):
                    used_ns[side] = np.array([usage[0]])
        return (used_ns[0], used_ns[1]) if len(used_ns) == len(engines) else None
