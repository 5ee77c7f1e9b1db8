"""What each of `infer`'s operations works with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_infer.api.precision import PrecisionChecks
from pytest_infer.api.recorder import Recorder
from pytest_infer.comparison.baseline import Baseline
from pytest_infer.comparison.case import ComparedCase
from pytest_infer.comparison.sink import Sink
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError
from pytest_infer.measure.prompts import Prompts
from pytest_infer.results.measurement import Scores


@dataclass(frozen=True)
class Scoring:
    """One `accuracy()` or `agreement()` that a test made, which can be made again on another build."""

    measured: Scores
    repeat: Callable[[Build], Scores]
    reference: Build | None = None
    """What `agreement()` compared with."""


@dataclass
class Context:
    """One test's runner and recorder, and what it is compared with. The `infer` fixture makes it."""

    runner: Runner
    recorder: Recorder
    folder: Path
    """The test file's folder, where relative paths start."""
    baseline: Baseline
    sink: Sink
    is_swept: bool = False
    """True if the test has other precisions, backends or options too, even if this run leaves them out."""
    scorings: list[Scoring] = field(default_factory=list)
    generations: list[Prompts] = field(default_factory=list)
    """What each `generate()` of the test asked for."""
    is_prepared: bool = False

    @property
    def case(self) -> ComparedCase:
        """What a comparison takes."""
        assert self.is_prepared
        return ComparedCase(self.runner, self.recorder.result, self.baseline)

    @cached_property
    def precision(self) -> PrecisionChecks:
        return PrecisionChecks(self.runner, self.recorder, enabled=self.sink.is_candidate)

    def prepare_baseline(self) -> None:
        """Has the baseline find this case's entry, once. Against a revision, that runs its test."""
        if not self.is_prepared:
            self.recorder.note(*self.baseline.prepare())
            self.recorder.set_former_test(self.baseline.former_test)
            if self.baseline.match() is not None:
                commit = self.baseline.commit
                saved = f"the saved baseline ({commit:.10})" if commit else "the saved baseline"
                self.recorder.set_baseline(saved if self.baseline.is_stored else self.baseline.title, commit)
            if (acceptances := self.baseline.acceptances) and (test := self.recorder.result.test):
                self.recorder.set_accepted(acceptances.of(test))
                self.recorder.note(*acceptances.notes_for(test))
            self.is_prepared = True

    def engine(self) -> LoadedEngine:
        """Loads the case's own engine if need be, and records what really runs."""
        if self.recorder.ingested:
            raise InputError("This test's result is a log's, so it cannot also measure. Use another test.")
        runner = self.runner
        try:
            engine = runner.engine()
        finally:
            self.recorder.result.host = runner.board_name or self.recorder.result.host
        backend = runner.session.inventory.backend(runner.allocator.stand_in(runner.spec.backend))
        self.recorder.describe(engine, runner.own_build, backend.device_kind)
        return engine
