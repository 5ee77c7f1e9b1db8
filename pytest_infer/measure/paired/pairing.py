"""The one loop of paired timing: it loads two sides again and again, and a workload times each pair."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from pytest_infer.engine.client import NonFiniteOutput
from pytest_infer.errors import EngineCrashed, EngineError, OutOfMemory
from pytest_infer.measure.paired.pair import Pair

CANDIDATE, OTHER = 0, 1
# No pair spends more than this share of the time allowed on further calls.
_PAIR_SHARE = 1 / 24


def in_turn(round_number: int) -> tuple[int, int]:
    """The two sides, of which each goes first in every other round."""
    return (CANDIDATE, OTHER) if round_number % 2 else (OTHER, CANDIDATE)


class Suspendable(Protocol):
    def suspend(self) -> None: ...

    def close(self) -> None: ...


_Engine = TypeVar("_Engine", bound=Suspendable)
_Timed = TypeVar("_Timed", contravariant=True)


@dataclass(frozen=True)
class PairContext:
    """What a workload is told about the pair that it times."""

    number: int
    """How many pairs came before it."""
    min_calls: int
    """The calls a side that are asked for, if time allows."""
    max_s: float
    """The most time to spend on calls beyond those that a pair needs."""
    load_s: float = 0.0


class Workload(Protocol[_Timed]):
    """What two sides do in their turns. Each way of timing gives a `Pair` for each of its named series."""

    def warm_up(self, side: int, engine: _Timed) -> None: ...

    def side_by_side(self, engines: Mapping[int, _Timed], pair: PairContext) -> dict[str, Pair]:
        """Times two loaded engines in short turns."""

    def one_at_a_time(self, load_alone: Callable[[int], _Timed], pair: PairContext) -> dict[str, Pair]:
        """Times one side and then the other. `load_alone` closes the earlier one."""


@dataclass
class Pairing(Generic[_Engine]):
    """Call `pair()` for as long as a verdict is open, and then `close()`.

    Each load has a speed of its own, so each pair gets fresh loads. Both stay loaded and take turns, unless
    they do not fit together. From then on, their loads alternate.
    """

    load: Callable[[int], _Engine]
    """Gives a fresh engine of a side, with its inputs prepared."""
    workload: Workload[_Engine]
    max_s: float
    clock: Callable[[], float] = time.monotonic
    loaded: _Engine | None = None
    """The candidate's engine if it is loaded and warm. It serves in the first pair."""
    keeps_loads: bool = False
    """True for two servers, which a new connection does not load again."""

    def __post_init__(self) -> None:
        self.engines: dict[int, _Engine] = {}
        """The last pair's engines by side, which stay loaded until the next pair."""
        self.alternating = False
        """Set once the two engines have failed to run side by side."""
        self.elapsed_s = 0.0
        self._open = ExitStack()
        self._loading_second = False
        self._start_s = self.clock()
        self._pairs = 0

    def pair(self, min_calls: int = 0) -> dict[str, Pair]:
        """Times a fresh pair of loads, with `min_calls` a side if time allows."""
        by_series = self._timed(PairContext(self._pairs, min_calls, self.max_s * _PAIR_SHARE))
        self._pairs += 1
        self.elapsed_s = self.clock() - self._start_s
        out_of_time = self.elapsed_s * (1 + 1 / self._pairs) > self.max_s
        return {
            series: replace(pair, elapsed_s=self.elapsed_s, out_of_time=out_of_time)
            for series, pair in by_series.items()
        }

    def close(self) -> None:
        self.engines = {}
        self._open.close()

    def _timed(self, pair: PairContext) -> dict[str, Pair]:
        if not self.alternating:
            try:
                load_s = self._load_both()
                return self.workload.side_by_side(self.engines, replace(pair, load_s=load_s))
            except EngineError as error:
                if self.keeps_loads or not self._is_lack_of_room(error):
                    raise
                self.alternating = True
        with self._open:
            return self.workload.one_at_a_time(self._load_alone, pair)

    def _load_both(self) -> float:
        """Loads the sides that this pair lacks, and returns the seconds that it took."""
        start_s = self.clock()
        if not self.keeps_loads:
            self.close()
        if self.loaded:
            self.engines[CANDIDATE], self.loaded = self.loaded, None
            self._open.callback(self.engines[CANDIDATE].close)
            self.engines[CANDIDATE].suspend()
        # Sides take it in turns to load first, in case the first or the second load is favoured.
        for side in sorted({CANDIDATE, OTHER} - self.engines.keys(), reverse=self._pairs % 2 == 0):
            self._loading_second = bool(self.engines)
            self.engines[side] = self._load_warm(side)
        self._loading_second = False
        return self.clock() - start_s

    def _load_alone(self, side: int) -> _Engine:
        self.close()
        return self._load_warm(side)

    def _load_warm(self, side: int) -> _Engine:
        engine = self.load(side)
        self._open.callback(engine.close)
        self.workload.warm_up(side, engine)
        return engine

    def _is_lack_of_room(self, error: EngineError) -> bool:
        """True if two engines do not fit in memory, or a device that holds one at a time refused the second.

        Any other fault is the model's, even if it would not recur.
        """
        refused = self._loading_second and not isinstance(error, EngineCrashed | NonFiniteOutput)
        return refused or isinstance(error, OutOfMemory)
