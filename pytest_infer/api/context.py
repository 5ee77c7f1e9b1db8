"""What each of `infer`'s operations works with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_infer.api.recorder import Recorder
from pytest_infer.comparison.revision.case import OtherCase
from pytest_infer.comparison.revision.recording import Recording
from pytest_infer.comparison.revision.revision import Revision
from pytest_infer.comparison.saved.store import Baseline
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError
from pytest_infer.measure.prompts import Prompts
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.match import Match, match_of
from pytest_infer.verdicts.tolerances import Tolerances


@dataclass(frozen=True)
class Counterpart:
    """The test of another revision that stands for today's."""

    revision: Revision
    test: str | None
    """None if the case is new."""
    needs_evidence: bool = False
    """True if their names do not show that, so that their data must."""


@dataclass(frozen=True)
class Scoring:
    """One `accuracy()` or `agreement()` that a test made, which can be made again on another build."""

    measured: Measurement
    repeat: Callable[[Build], Measurement]
    reference: Build | None = None
    """What `agreement()` compared with."""


@dataclass(frozen=True)
class Context:
    """One test's runner and recorder, and what it is compared with. The `infer` fixture makes it."""

    runner: Runner
    recorder: Recorder
    folder: Path
    """The test file's folder, where relative paths start."""
    saved: Baseline | None = None
    staging: Path | None = None
    """Where to copy the models that a baseline is to keep, if this run saves one."""
    counterpart: Counterpart | None = None
    recording: Recording | None = None
    """Set if this is itself the other revision's test."""
    always_stores: bool = False
    """True if the results are stored even though nothing here is compared."""
    scorings: list[Scoring] = field(default_factory=list)
    generations: list[Prompts] = field(default_factory=list)
    """What each `generate()` of the test asked for."""

    @cached_property
    def other_case(self) -> OtherCase | None:
        """What the other revision gave for this case. The first use may run its test."""
        if self.counterpart is None or (test := self.counterpart.test) is None:
            return None
        self.runner.unload()
        other = OtherCase(
            self.counterpart.revision, self.runner, test, needs_evidence=self.counterpart.needs_evidence
        )
        self.recorder.note(*other.notes)
        if other.entry:
            self.recorder.set_counterpart(test)
        return other

    @property
    def baseline(self) -> Baseline | None:
        """Where the other side's models are kept."""
        return self.other_case.baseline if self.other_case else self.saved

    @property
    def match(self) -> Match | None:
        """None if nothing is compared. It is looked up each time, since a log can change what the case is."""
        if self.counterpart is None:
            return self.saved.index.match(self.recorder.result) if self.saved else None
        if (other := self.other_case) is None or other.entry is None:
            return Match()
        if other.failure and not (other.entry.gated_scores or other.entry.benchmarks()):
            return Match(reason=other.failure)
        return match_of(self.recorder.result, other.entry)

    @property
    def entry(self) -> Result | None:
        """The baseline's entry for this case, if there is one that it can be compared with."""
        return match.entry if (match := self.match) else None

    @property
    def stores_results(self) -> bool:
        """False if nothing will store or compare a fingerprint, which takes reading every sample."""
        settings = self.runner.settings
        return self.always_stores or bool(
            self.saved or self.counterpart or self.recording or settings.save_baseline or settings.reports
        )

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances.of(self.runner.settings)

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
