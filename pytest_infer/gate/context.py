"""What each of `infer`'s operations works with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pytest_infer.baseline.store import Baseline
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError
from pytest_infer.gate.recorder import Recorder
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.match import Match
from pytest_infer.verdicts.tolerances import Tolerances


@dataclass(frozen=True)
class Context:
    """One test's runner, recorder and baseline. The `infer` fixture makes it."""

    runner: Runner
    recorder: Recorder
    folder: Path
    """The test file's folder, where relative paths start."""
    baseline: Baseline | None = None
    staging: Path | None = None
    """Where to copy the models that a baseline is to keep, if this run saves one."""

    @property
    def match(self) -> Match | None:
        """None without a baseline. It is looked up each time, since a log can change what the case is."""
        return self.baseline.index.match(self.recorder.result) if self.baseline else None

    @property
    def entry(self) -> Result | None:
        """The baseline's entry for this case, if there is one that it can be compared with."""
        return match.entry if (match := self.match) else None

    @property
    def stores_results(self) -> bool:
        """False if nothing will store or compare a fingerprint, which takes reading every sample."""
        settings = self.runner.settings
        return bool(self.baseline or settings.save_baseline or settings.reports)

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances.of(self.runner.settings)

    def engine(self) -> LoadedEngine:
        """Loads the case's own engine if need be, and records what really runs."""
        if self.recorder.ingested:
            raise InputError("This test's result is a log's, so it cannot also measure. Use another test.")
        runner, engine = self.runner, self.runner.engine()
        backend = runner.session.inventory.backend(runner.allocator.stand_in(runner.spec.backend))
        self.recorder.describe(engine, runner.own_build, backend.device_kind)
        return engine
