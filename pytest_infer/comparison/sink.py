"""Where a test leaves what a later comparison needs of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.backends.protocol import Arrays
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.engine.answers import Answers
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.models.model import Model


@dataclass
class Sink:
    """Takes the models of a run that saves a baseline. Another revision's pytest has one that takes more."""

    models: Path | None = None
    """Where to copy the models that are to be kept. A model that a fixture made may not outlast its test."""
    wants_fingerprints: bool = False
    """False if nothing will store or compare the results, since a fingerprint takes reading every sample."""
    answers: Answers | None = None
    """Where to leave the outputs of each pass, for the candidate's side."""
    is_brief: bool = False
    """True if a benchmark is only to show what it times, since pairs will follow."""
    is_candidate = True
    """False in another revision's pytest, whose own faults must not keep it from being measured."""

    def model(self, own: Model) -> Model:
        """The model that the test is to use. `own` is the one that it names."""
        return own

    def dataset(self, session: Session, own: Dataset | None, count: int | None, batch: int) -> Dataset | None:
        """The dataset that the test is to use. `own` is the one that it names."""
        return own

    def keep(self, model: Path, sha256: str | None) -> None:
        if self.models and sha256:
            from pytest_infer.comparison.folder import kept_models

            kept_models.stage(self.models, model, sha256)

    def scored(self, runner: Runner) -> None:
        """Called once the runner's own engine has been scored."""
        self.ran(runner)

    def ran(self, runner: Runner) -> None:
        """Called when the runner's own engine has done some work, and when the test ends."""
        if runner.settings.is_compared or not self.is_candidate:
            runner.note_loaded_files()

    def read_brief_timings(self) -> None:
        """Called when the test reads a value of a benchmark that `is_brief` has cut short."""

    def timed(self, runner: Runner, label: str, batches: Sequence[Arrays]) -> None:
        """Called once the runner's own engine has been timed on a real device."""
        self.ran(runner)
        self.keep(runner.own_build.path, runner.own_build.sha256)
