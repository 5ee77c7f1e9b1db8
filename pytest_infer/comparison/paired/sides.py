"""Pairs two builds, for a paired check or for `compare()`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

from pytest_infer.backends import registry
from pytest_infer.backends.info import Takes
from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.sequential import LONG_CALL_NS
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.measure import timing
from pytest_infer.measure.paired.pair import Pair
from pytest_infer.measure.paired.pairing import Pairing
from pytest_infer.measure.paired.tokens import TokenPairing


class Sides:
    """Today's build and another, timed against each other on fresh pairs of loads. Close it afterwards."""

    _pairing: Pairing | TokenPairing

    def __init__(self, runner: Runner, other: Build) -> None:
        self.runner = runner
        self.builds = (runner.own_build, other)
        self.other_runtime: dict[str, str] = {}

    def close(self) -> None:
        self._pairing.close()

    @property
    def notes(self) -> list[str]:
        alternated = (
            "the two engines did not run side by side, so their loads alternated, which is less precise"
        )
        return [alternated] if self._pairing.alternating else []

    def _load_afresh(self, side: int) -> LoadedEngine:
        engine = self.runner.load_afresh(self.builds[side])
        if side:
            self.other_runtime = dict(engine.info.runtime)
        return engine


class PairedGenerators(Sides):
    """Two builds that generate, each from its own list of as many prompts."""

    _pairing: TokenPairing

    def __init__(
        self,
        runner: Runner,
        other: Build,
        prompts: tuple[Sequence[str], Sequence[str]],
        max_tokens: int,
        streams: int,
    ) -> None:
        super().__init__(runner, other)
        self._prompts, self._max_tokens = prompts, max_tokens
        runner.unload()
        self._pairing = TokenPairing(
            (partial(self._load, 0), partial(self._load, 1)),
            list(map(len, prompts[0])),
            max_tokens,
            streams,
            runner.settings.max_duration_s,
            keeps_loads=all(build.is_server for build in self.builds),
        )

    @property
    def notes(self) -> list[str]:
        reached, prompts = self._pairing.requests, len(self._prompts[0])
        partly = "the pairs timed fewer than half of the prompts, spread from the longest to the shortest"
        return super().notes + [partly] * (2 * reached < prompts)

    def pair(self) -> dict[str, Pair]:
        return self._pairing.pair()

    def _load(self, side: int) -> LoadedEngine:
        engine = self._load_afresh(side)
        engine.prepare_prompts(self._prompts[side], self._max_tokens)
        return engine


class PairedBuilds(Sides):
    """Two builds that are called on batches.

    `warm_call_ns` is the typical call of the runner's own engine, if that has just been timed on `batches`.
    """

    _pairing: Pairing

    def __init__(
        self,
        runner: Runner,
        other: Build,
        batches: Sequence[Arrays],
        other_batches: Sequence[Arrays],
        warm_call_ns: float = 0,
    ) -> None:
        super().__init__(runner, other)
        self.batches = (batches, other_batches)
        self.elapsed_s = 0.0
        count = min(map(len, self.batches))
        shapes = sorted({index for side in self.batches for index in timing.distinct_shapes(side[:count])})
        computes_only = all(self._computes_only(build) for build in self.builds)
        are_files = not any(build.is_code for build in self.builds)
        # Code, a device or another shape may go on getting faster, which would favour the side that is warm.
        reuse = computes_only and are_files and len(shapes) == 1 and warm_call_ns >= LONG_CALL_NS
        if not reuse:
            runner.unload()
        self._pairing = Pairing(
            (partial(self._load, 0), partial(self._load, 1)),
            count,
            runner.settings.max_duration_s,
            shapes=shapes,
            threads=runner.settings.threads,
            computes_only=computes_only,
            are_files=are_files,
            loaded=(runner.engine(), warm_call_ns) if reuse else None,
        )

    def pair(self, min_calls: int) -> Pair:
        pair = self._pairing.pair(min_calls)
        self.elapsed_s = pair.elapsed_s
        return pair

    def warm_engine(self, side: int) -> tuple[LoadedEngine, float] | None:
        """A side's engine of the last pair and its typical call in ns, if it is still loaded."""
        engine, call_ns = (
            cast("LoadedEngine | None", self._pairing.engines.get(side)),
            self._pairing.calls_ns[side],
        )
        return (engine, call_ns) if engine and call_ns and not engine.closed else None

    def _computes_only(self, build: Build) -> bool:
        """A user's backend or `.py` model may poll a clock or a device, which looks like computing."""
        runner = self.runner
        backend = runner.allocator.stand_in(build.spec.backend)
        on_cpu = runner.session.inventory.backend(backend).device_kind == "cpu"
        ours = registry.info(backend).takes not in (Takes.CODE, Takes.UNKNOWN)
        return on_cpu and ours and runner.session.has_linux_children

    def _load(self, side: int) -> LoadedEngine:
        engine = self._load_afresh(side)
        batches = [bind_batch(inputs, engine.info.inputs) for inputs in self.batches[side]]
        # The first call on each shape is slow, and these calls also show a side that gives NaN.
        for index in timing.distinct_shapes(batches):
            engine.run(batches[index])
        engine.prepare(batches)
        return engine
