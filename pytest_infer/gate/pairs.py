"""Pairs two builds, for a paired check or for `compare()`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.measure import timing
from pytest_infer.measure.pairing import Pairing
from pytest_infer.verdicts.intervals import Pair


class PairedBuilds:
    """Today's build and another, timed against each other on fresh pairs of loads."""

    def __init__(
        self,
        runner: Runner,
        today: Build,
        other: Build,
        batches: Sequence[Arrays],
        other_batches: Sequence[Arrays],
        stall_spacing: int = 0,
    ) -> None:
        self._runner = runner
        self._other = other
        self.other_runtime: dict[str, str] = {}
        loads = (partial(self._load, today, batches), partial(self._load, other, other_batches))
        self._pairing = Pairing(
            loads,
            min(len(batches), len(other_batches)),
            runner.settings.max_duration_s,
            stall_spacing=stall_spacing,
        )

    def pairs(self, spare: int = 0) -> Iterator[Pair]:
        for done, (log_ratios, spent) in enumerate(self._pairing.pairs(spare), 1):
            self._runner.progress(f"timed {done} pairs against {self._other}")
            yield Pair(log_ratios, spent)

    @property
    def notes(self) -> list[str]:
        alternated = (
            "the two engines did not run side by side, so their loads alternated, which is less precise"
        )
        return [alternated] if self._pairing.alternating else []

    def _load(self, build: Build, given: Sequence[Arrays]) -> LoadedEngine:
        engine = self._runner.load_afresh(build)
        if build is self._other:
            self.other_runtime = dict(engine.info.runtime)
        batches = [bind_batch(inputs, engine.info.inputs) for inputs in given]
        # The first call on each shape is slow, and these calls also show a side that gives NaN.
        for index in timing.distinct_shapes(batches):
            engine.run(batches[index])
        engine.prepare(batches)
        return engine
