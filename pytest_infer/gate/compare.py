"""Sets two builds against each other, for a paired check or for compare()."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Build, Rig
from pytest_infer.measure import timing
from pytest_infer.measure.pairing import Pairing
from pytest_infer.verdicts import intervals, paired
from pytest_infer.verdicts.intervals import Interval, Pair
from pytest_infer.verdicts.limits import Limit

_PRECISE_WIDTH = math.log(1.05)
_PAIRS_FOR_PRECISION = 24


class Duel:
    def __init__(
        self, rig: Rig, today: Build, other: Build, batches: Sequence[Arrays], stall_spacing: int = 0
    ) -> None:
        self._rig = rig
        self._batches = batches
        self._other = other
        self.other_runtime: dict[str, str] = {}
        loads = (partial(self._load, today), partial(self._load, other))
        self._pairing = Pairing(loads, len(batches), rig.settings.max_duration_s, stall_spacing=stall_spacing)

    def _load(self, build: Build) -> LoadedEngine:
        engine = self._rig.load(build)
        if build is self._other:
            self.other_runtime = dict(engine.info.runtime)
        batches = [bind_batch(inputs, engine.info.inputs) for inputs in self._batches]
        # The first call on each shape is slow, and a side that gives NaN is no yardstick.
        for index in timing.distinct_shapes(batches):
            engine.run(batches[index])
        engine.prepare(batches)
        return engine

    def pairs(self, spare: int = 0) -> Iterator[Pair]:
        for done, (log_ratios, spent) in enumerate(self._pairing.pairs(spare), 1):
            self._rig.progress(f"timed {done} pairs against {self._other}")
            yield Pair(log_ratios, spent)

    def estimate(self, limits: Sequence[Limit]) -> Interval:
        """The ratio of typical calls: precise, and clear of these limits on the speed-up if time allows."""
        log_ratios = []
        for pair in self.pairs():
            log_ratios.append(pair.log_ratios["qps"])
            if len(log_ratios) in intervals.LOOKS:
                seen = intervals.interval(log_ratios)
                precise = (
                    math.log(seen.high / seen.low) <= _PRECISE_WIDTH or seen.pairs >= _PAIRS_FOR_PRECISION
                )
                if precise and not any(paired.straddles(limit, seen) for limit in limits):
                    break
        return intervals.interval(log_ratios)

    @property
    def notes(self) -> list[str]:
        alternated = (
            "the two engines did not run side by side, so their loads alternated, which is less precise"
        )
        return [alternated] if self._pairing.alternating else []
