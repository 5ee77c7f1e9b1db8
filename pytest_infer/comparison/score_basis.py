"""Finds what each of the candidate's scores can be compared with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_infer.comparison import data, kept_builds
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.methods import MethodChange, method_change
from pytest_infer.engine.spec import Build
from pytest_infer.results.measurement import ModelIdentity, Score, Scores
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import scores


@dataclass(frozen=True)
class Pass:
    """One pass over the data."""

    measured: Scores
    outputs_crc: int
    """Equal in two passes of a model whose answers do not vary."""


ScorePass = Callable[[Build, ModelIdentity | None], Pass]
"""Scores a fresh load of a build. For the baseline's model, it is also told which that is."""


@dataclass(frozen=True)
class Basis:
    """Both sides of one score, on the same samples."""

    ours: Score
    theirs: Score
    remark: str = ""
    """Says where `theirs` comes from, if it is not the stored value."""
    indices: Sequence[int] | None = None
    """The samples, if they are only some of those that the candidate scored."""
    rescored: bool = False
    """True if a save is to store `theirs` under the candidate's fingerprint and method."""


class NoBasis(Exception):
    """A score cannot be compared. Its message says why."""


class BasisFinder:
    """Gives the `Basis` of each score of one measurement. It scores each of the baseline's models once."""

    def __init__(self, case: ComparedCase, entry: Result, measured: Scores, score: ScorePass) -> None:
        self._case, self._entry, self._measured, self._score = case, entry, measured, score
        self._passes: dict[str, Scores | NoBasis] = {}
        self.remarks = Judgement()
        """What a reader should know about the bases so far."""

    def basis(self, name: str) -> Basis:
        """Raises NoBasis if the score has none."""
        saved, theirs = self._entry.measurements.holder_of(name), scores.saved_score(self._entry, name)
        if saved is None or theirs is None:
            raise NoBasis(f"the baseline has no {name}")
        ours = self._measured.gated[name]
        if change := method_change(self._case, (self._measured, saved), (ours.by, theirs.by)):
            try:
                return self._by_present_method(name, ours, theirs, change)
            except NoBasis:
                self.remarks += change.as_it_is
        case = self._case
        same_data = case.baseline.same_samples or data.is_same_data(case.runner, ours.on, theirs.on)
        if same_data and self._entry.batch == case.result.batch:
            has_old_fingerprint = case.baseline.is_stored and not ours.on.is_same(theirs.on)
            return Basis(ours, theirs, rescored=has_old_fingerprint and not change)
        return self._on_other_data(name, ours, theirs, same_data=same_data)

    def _by_present_method(self, name: str, ours: Score, saved: Score, change: MethodChange) -> Basis:
        if change.is_same_model:
            if change.of_recipe and self._has_fallen(name, saved):
                self._note(
                    "the baseline's own model now scores less too, so the loss is not the new recipe's"
                )
                return Basis(ours, saved)
            self.remarks += change.renewed
            return Basis(ours, ours)
        theirs = self._rescored(name, change.saved, lambda: change.present_build(self._case), "present")
        self.remarks += change.measured_again
        return Basis(ours, theirs, " by the present method", rescored=True)

    def _has_fallen(self, name: str, saved: Score) -> bool:
        """True if the entry's own model no longer reaches its stored score, as when `preprocess` changed."""
        case, ours = self._case, self._measured.gated[name]
        if not data.is_same_data(case.runner, ours.on, saved.on):
            return False
        try:
            again = self._rescored(name, saved.by, lambda: self._kept_build(saved.by), "kept")
        except NoBasis:
            return False
        return (
            scores.check(name, case.result, self._entry, again, saved, case.tolerances).verdict == "regressed"
        )

    def _on_other_data(self, name: str, ours: Score, theirs: Score, *, same_data: bool) -> Basis:
        """The basis where the data or the batch size is not the entry's."""
        case, entry = self._case, self._entry
        own, saved = ours.by, theirs.by
        alike = bool(own.model) and saved.options == own.options and not case.runner.settings.baseline_python
        same_file = alike and saved.model == own.model
        # New calibration data changes a derived model a little, and that is no fault of the user's model.
        same_source = alike and saved.source == own.source and case.result.runtime == entry.runtime
        same_source = same_source and list(saved.keep_float) == list(own.keep_float)
        why = ""
        if not (same_file or same_source):
            try:
                again = self._rescored(name, saved, lambda: self._kept_build(saved), "kept")
            except NoBasis as lack:
                why = str(lack)
            else:
                self._note("the data or the batch size is new, so the baseline's model was scored again")
                return Basis(ours, again, " on the candidate's data", rescored=True)
        # The stored answers still show a change in code or in `preprocess`, which scoring again cannot.
        comparable = entry.batch == case.result.batch and (same_file or not same_source)
        if comparable and (shared := data.shared_samples(case.runner, ours, theirs)):
            indices, ours, theirs = shared
            return Basis(ours, theirs, f" on the {len(indices)} samples that both scored", indices)
        if same_file or same_source:
            self._note("the data or the batch size is new, and the model is the baseline's own")
            return Basis(ours, ours)
        if (
            same_data
            and own.model
            and saved.model
            and own.model != saved.model
            and own.source != saved.source
        ):
            # A model that was exported for one batch size cannot run at another, and its score still stands.
            return Basis(ours, theirs, f" at batch size {entry.batch}")
        raise NoBasis(f"{scores.other_data(ours, theirs)}, and {why}")

    def _kept_build(self, saved: ModelIdentity) -> Build | None:
        runner, path = self._case.runner, self._case.baseline.kept_model(saved.model)
        return kept_builds.from_kept(runner, runner.spec, path, saved.options) if path else None

    def _rescored(
        self, name: str, saved: ModelIdentity, build: Callable[[], Build | None], how: str
    ) -> Score:
        """Scores one of the baseline's models on the candidate's data. `how` names the way to build it."""
        if (key := f"{how} {saved}") not in self._passes:
            self._passes[key] = self._score_again(saved, build)
        if isinstance(found := self._passes[key], NoBasis):
            raise found
        if name not in found.gated:
            raise NoBasis(f"the baseline's model gives no {name}")
        return found.gated[name]

    def _score_again(self, saved: ModelIdentity, build: Callable[[], Build | None]) -> Scores | NoBasis:
        # A damaged model is an error, and no mere lack of a basis.
        self._case.baseline.kept_model(saved.model)
        try:
            if (built := build()) is None:
                return NoBasis("the baseline did not keep its model")
            self._case.runner.unload()
            return self._score(built, saved).measured
        except (
            Exception
        ) as error:  # The candidate's postprocess may fail in any way on another model's outputs.
            reason = str(error).partition("\n")[0]
            return NoBasis(f"the baseline's model cannot be scored on the candidate's data: {reason}")

    def _note(self, note: str) -> None:
        self.remarks += Judgement(notes=[note])
