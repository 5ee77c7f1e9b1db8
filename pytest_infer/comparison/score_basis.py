"""Finds what each of the candidate's scores can be compared with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pytest_infer.comparison import data, kept_builds
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.methods import MethodChange, method_change
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.answers import AnswerLog
from pytest_infer.measure.scores.formulas import FORMULAS
from pytest_infer.measure.scores.own_metrics import OwnMetrics
from pytest_infer.measure.scores.per_sample import Evaluate, by_formula
from pytest_infer.results.measurement import ModelIdentity, Rescored, Score, ScoredOn, Scores
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.scores import checks as scores
from pytest_infer.verdicts.scores.pair import Family, ScorePair
from pytest_infer.verdicts.scores.shared_samples import SharedSamples
from pytest_infer.wording import figure

# New calibration data moves a derived model's score by chance, though by no more than this share of it.
_RECALIBRATION = 0.05
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Pass:
    """One pass over the data."""

    measured: Scores
    outputs_crc: int
    """Equal in two passes of a model whose answers do not vary."""
    own: OwnMetrics | None = None
    log: AnswerLog | None = None


@dataclass(frozen=True)
class ScorePass:
    """How to make a further pass of one `accuracy()` or `agreement()`."""

    run: Callable[[Build, ModelIdentity | None, Sequence[int] | None], Pass]
    """Scores a fresh load of a build. It is told which of the baseline's models that is, if it is one, and
    the indices of the samples, if they are not all of the candidate's."""
    has_user_code: bool
    """True if the user's code, such as `postprocess`, comes between the model's outputs and every score."""
    is_repeatable: bool
    """True if another pass is known to give the same scores."""
    own: OwnMetrics | None = None
    """The user's own metrics, with the labels of the first pass."""
    log: AnswerLog | None = None
    """The labels and the answers of the first pass."""


@dataclass(frozen=True)
class Basis:
    """Both sides of one score, on the same samples."""

    ours: Score
    theirs: Score
    remark: str = ""
    """Says where `theirs` comes from, if it is not the stored value."""
    shared: SharedSamples | None = None
    """The samples, if the data is not the baseline's and only those that both have are compared."""
    bar: Rescored | None = None
    """What a save is to store under the candidate's fingerprint and method, if not the candidate's score."""
    is_by_other_method: bool = False
    """True if the stored values mean something else than the candidate's."""


class NoBasis(Exception):
    """A score cannot be compared. Its message says why."""


class BasisFinder:
    """Gives the `Basis` of each score of one measurement. It scores each of the baseline's models once."""

    def __init__(self, case: ComparedCase, entry: Result, measured: Scores, score: ScorePass) -> None:
        self._case, self._entry, self._measured, self._score = case, entry, measured, score
        self._passes: dict[str, Scores | NoBasis] = {}
        self._partial_passes: dict[SharedSamples, Scores | None] = {}
        self._pairs: dict[object, ScorePair | None] = {}
        self.remarks = Judgement()
        """What a reader should know about the bases so far."""

    def basis(self, name: str) -> Basis:
        """Raises NoBasis if the score has none."""
        saved, theirs = self._entry.measurements.holder_of(name), scores.saved_score(self._entry, name)
        if saved is None or theirs is None:
            raise NoBasis(f"the baseline has no {name}")
        ours = self._measured.gated[name]
        change = method_change(self._case, (self._measured, saved), (ours.by, theirs.by))
        if change and change.of_recipe and self._has_fallen(name, theirs):
            self._note("the baseline's own model now scores less too, so the loss is not the new recipe's")
        elif change:
            try:
                return self._by_present_method(name, ours, change)
            except NoBasis:
                self.remarks += change.as_it_is
        case = self._case
        if self._is_same_data(ours, theirs) and self._entry.batch == case.result.batch:
            has_old_fingerprint = case.baseline.is_stored and not ours.on.is_same(theirs.on)
            return Basis(ours, theirs, bar=_as_bar(theirs) if has_old_fingerprint and not change else None)
        return self._on_other_data(name, ours, theirs)

    def pair(
        self, name: str, ours: Score, theirs: Score, shared: SharedSamples | None = None
    ) -> ScorePair | None:
        """The values by sample of two scores that are on the same samples."""
        if (key := (name, ours.per_sample, ours.on.samples, theirs.per_sample)) not in self._pairs:
            self._pairs[key] = ScorePair.of(
                ours, theirs, shared.ours if shared else None, self._evaluate(name)
            )
        return self._pairs[key]

    def group_pairs(self, name: str, whole: str, basis: Basis) -> list[tuple[ScorePair, str]]:
        """Each way to compare a score's classes or slices, with its remark. `basis` is that of the `whole`.

        The stored answers come first, since only they show a loss that comes from code.
        """
        ours, evaluate = self._measured.by_group[name], self._evaluate(whole)
        # An entry from before the test had these groups still has the whole score's values.
        saved = [each for each in map(self._entry.scores.get, (name, whole)) if each and each.per_sample]
        stored = (self._stored_groups(name, ours, theirs, evaluate) for theirs in saved)
        found = (
            [] if basis.is_by_other_method else [each for each in [next(filter(None, stored), None)] if each]
        )
        passes = (each for each in self._passes.values() if isinstance(each, Scores))
        again = next((each for each in passes if each.gated.get(whole) is basis.theirs), None)
        old = self._entry.scores.get(whole)
        if not (found or again) and old and old.by.model and old.by != self._measured.gated[whole].by:
            with suppress(NoBasis):
                again = self._pass_of(old.by, partial(self._kept_build, old.by), "kept")
        if again and name in again.by_group:
            pair = ScorePair.of(ours, again.by_group[name], None, evaluate)
            found += [(pair, basis.remark)] if pair else []
        return found

    def _stored_groups(
        self, name: str, ours: Score, theirs: Score, evaluate: Evaluate
    ) -> tuple[ScorePair, str] | None:
        if self._is_same_data(ours, theirs):
            pair = ScorePair.of(ours, theirs, None, evaluate)
            return (pair, "") if pair else None
        if (shared := SharedSamples.of(ours.on, data.with_hashes(self._case.runner, theirs.on))) is None:
            return None
        formula = FORMULAS.get(ours.per_sample.formula) if ours.per_sample else None
        is_apart = formula and not formula.stands_alone and len(shared.theirs) == theirs.on.samples
        on_shared = self._pass_on_only(shared) if is_apart and len(shared.ours) != ours.on.samples else None
        pair = shared.pair(on_shared.by_group.get(name, ours) if on_shared else ours, theirs, evaluate)
        return (pair, shared.remark) if pair else None

    def indices(self, shared: SharedSamples) -> list[int]:
        """Where the shared samples are in the candidate's dataset."""
        scored = data.scored_indices(self._case.runner)
        return [scored[position] for position in shared.ours]

    def value_in(self, again: Pass, name: str, basis: Basis) -> float:
        """The value that a further pass of the candidate gives, on a basis's samples."""
        score = again.measured.gated[name]
        if (shared := basis.shared) is None:
            return score.value
        self._partial_passes.clear()
        narrowed = shared.narrowed(score, self._evaluate(name)) or self._scored_on_only(name, shared)
        return (narrowed or basis.ours).value

    def _by_present_method(self, name: str, ours: Score, change: MethodChange) -> Basis:
        if change.is_same_model:
            self.remarks += change.renewed
            return Basis(ours, ours)
        theirs = self._rescored(name, change.saved, lambda: change.present_build(self._case), "present")
        self.remarks += change.measured_again
        return Basis(ours, theirs, " by the present method", bar=_as_bar(theirs), is_by_other_method=True)

    def _has_fallen(self, name: str, saved: Score) -> bool:
        """True if the entry's own model no longer reaches its stored score, as when `preprocess` changed."""
        try:
            again = self._rescored(name, saved.by, lambda: self._kept_build(saved.by), "kept")
        except NoBasis:
            return False
        stored = self._with_stored_answers(name, again, saved, may_score_again=False)
        return stored is not None and self._regresses(name, stored.ours, stored.theirs, stored.shared)

    def _on_other_data(self, name: str, ours: Score, theirs: Score) -> Basis:
        """The basis where the data or the batch size is not the entry's.

        The baseline's model, scored again, shows a worse model on all the data. Only the stored answers
        show a loss that comes from code, since both models go through the candidate's.
        """
        case, own, saved = self._case, ours.by, theirs.by
        alike = bool(own.model) and saved.options == own.options and not case.runner.settings.baseline_python
        same_file = alike and saved.model == own.model
        same_source = alike and saved.source == own.source and case.result.runtime == self._entry.runtime
        same_source = same_source and own.is_derived_like(saved)
        stored, again = self._with_stored_answers(name, ours, theirs), None
        if not (same_file or same_source):
            try:
                again = self._rescored(name, saved, lambda: self._kept_build(saved), "kept")
            except NoBasis as lack:
                if stored is None:
                    raise NoBasis(f"{scores.other_data(ours, theirs)}, and {lack}") from None
        if stored is None:
            return self._without_stored_answers(name, ours, theirs, again)
        regresses = self._regresses(name, stored.ours, stored.theirs, stored.shared)
        if regresses and same_source and not same_file and self._is_from_calibration(name, stored, theirs):
            self._note("the model is the baseline's own, and new calibration data has changed it a little")
            return Basis(ours, ours)
        bar = self._bar(name, theirs, stored, again)
        # Where both show a regression the larger counts, so that accepting it accepts the other too.
        is_larger = again and abs(ours.value - again.value) >= abs(stored.ours.value - stored.theirs.value)
        if again and (not regresses or (is_larger and self._regresses(name, ours, again))):
            return replace(self._with_kept_model(ours, again), bar=bar)
        return replace(stored, bar=bar)

    def _with_kept_model(self, ours: Score, again: Score) -> Basis:
        self._note("the data or the batch size is new, so the baseline's model was scored again")
        return Basis(ours, again, " on the candidate's data", bar=_as_bar(again))

    def _with_stored_answers(
        self, name: str, ours: Score, theirs: Score, *, may_score_again: bool = True
    ) -> Basis | None:
        """Both sides on the samples that both have, if those are enough and the score can be had on them."""
        runner, batch = self._case.runner, self._entry.batch
        at_batch = "" if batch == self._case.result.batch else f" at batch size {batch}"
        if self._is_same_data(ours, theirs):
            # With no dataset, another batch size has other random inputs.
            return None if at_batch and runner.dataset is None else Basis(ours, theirs, at_batch)
        if (shared := SharedSamples.of(ours.on, data.with_hashes(runner, theirs.on))) is None:
            return None
        score_again = partial(self._scored_on_only, name, shared) if may_score_again else lambda: None
        sides = shared.sides(ours, theirs, self._evaluate(name), score_again)
        return Basis(*sides, at_batch + shared.remark, shared) if sides else None

    def _without_stored_answers(self, name: str, ours: Score, theirs: Score, again: Score | None) -> Basis:
        """The basis where only the models can be compared. With no score `again`, they are the same one."""
        if again is None:
            self._note("the data or the batch size is new, and the model is the baseline's own")
        basis = self._with_kept_model(ours, again) if again else Basis(ours, ours)
        suspect = self._suspect(name)
        if not suspect or not _is_worse(ours, theirs) or self._regresses(name, ours, basis.theirs):
            return basis
        # Without a count of samples, none is forgiven.
        if self._regresses(name, replace(ours, on=ScoredOn()), theirs):
            raise NoBasis(
                f"{name} is {figure(ours.value)} against the baseline's {figure(theirs.value)} on other "
                "data. It cannot be compared on enough of the same samples to tell whether the data or "
                f"{suspect} is the cause"
            )
        return replace(basis, bar=Rescored(baseline=theirs.value))

    def _suspect(self, name: str) -> str | None:
        """What could lower the scores of both models alike, apart from the data."""
        samples, score = self._case.runner.samples(), self._score
        is_own = self._evaluate(name) is not by_formula
        if (
            is_own
            or score.has_user_code
            or self._case.result.pipeline
            or (samples is not None and samples.has_user_code)
        ):
            return "your code"
        return None if self._entry.batch == self._case.result.batch else "the batch size"

    def _is_from_calibration(self, name: str, stored: Basis, theirs: Score) -> bool:
        """True if a loss is slight, and the baseline's own derived model does not share it."""
        is_slight = abs(stored.ours.value - stored.theirs.value) <= _RECALIBRATION * abs(stored.theirs.value)
        if not is_slight or stored.shared is None:
            return False
        return not (self._suspect(name) and self._has_fallen(name, theirs))

    def _bar(self, name: str, theirs: Score, stored: Basis, again: Score | None) -> Rescored | None:
        """What a save stores on the new data. A loss on the shared samples stays in it, so losses add up."""
        ours, shared, evaluate = self._measured.gated[name], stored.shared, self._evaluate(name)
        if shared is None:
            return _as_bar(theirs)
        sides = (stored.ours, again and shared.narrowed(again, evaluate))
        if not any(each and _is_worse(each, stored.theirs) for each in sides):
            return _as_bar(again) if again else None
        mixed = shared.overlaid(again or ours, theirs, evaluate)
        # No model ever had these answers, so they must not set a bar that the candidate itself would fail.
        if mixed and not _is_worse(mixed, again or ours) and not self._regresses(name, ours, mixed):
            return _as_bar(mixed)
        return Rescored(stays=True)

    def _is_same_data(self, ours: Score, theirs: Score) -> bool:
        return self._case.baseline.same_samples or data.is_same_data(self._case.runner, ours.on, theirs.on)

    def _regresses(self, name: str, ours: Score, theirs: Score, shared: SharedSamples | None = None) -> bool:
        case, pair = self._case, self.pair(name, ours, theirs, shared)
        # The other scores have no bases yet, so this takes each of them to need its share of the risk.
        family = Family(
            [pair] if pair else [], scores.share_of(self._measured, self._entry) / len(self._measured.gated)
        )
        sides = (case.result, self._entry, ours, theirs, case.tolerances)
        return scores.check(name, *sides, pair=pair, family=family).verdict == "regressed"

    def _evaluate(self, name: str) -> Evaluate:
        own, plain = self._score.own, name.removeprefix(self._measured.prefix)
        return partial(own.value_of, plain) if own and plain in own.by_name else by_formula

    def _scored_on_only(self, name: str, shared: SharedSamples) -> Score | None:
        """Scores the candidate on the shared samples alone. None if those have no such score."""
        return found.gated.get(name) if (found := self._pass_on_only(shared)) else None

    def _pass_on_only(self, shared: SharedSamples) -> Scores | None:
        if shared not in self._partial_passes:
            runner = self._case.runner
            runner.unload()
            try:
                self._partial_passes[shared] = self._score.run(
                    runner.own_build, None, self.indices(shared)
                ).measured
            except InputError:
                self._partial_passes[shared] = None
        return self._partial_passes[shared]

    def _kept_build(self, saved: ModelIdentity) -> Build | None:
        runner, path = self._case.runner, self._case.baseline.kept_model(saved.model)
        return kept_builds.from_kept(runner, runner.spec, path, saved.options) if path else None

    def _rescored(
        self, name: str, saved: ModelIdentity, build: Callable[[], Build | None], how: str
    ) -> Score:
        if name not in (found := self._pass_of(saved, build, how)).gated:
            raise NoBasis(f"the baseline's model gives no {name}")
        return found.gated[name]

    def _pass_of(self, saved: ModelIdentity, build: Callable[[], Build | None], how: str) -> Scores:
        """Scores one of the baseline's models on the candidate's data. `how` names the way to build it."""
        if (key := f"{how} {saved}") not in self._passes:
            self._passes[key] = self._score_again(saved, build)
        if isinstance(found := self._passes[key], NoBasis):
            raise found
        return found

    def _score_again(self, saved: ModelIdentity, build: Callable[[], Build | None]) -> Scores | NoBasis:
        # A damaged model is an error, and no mere lack of a basis.
        self._case.baseline.kept_model(saved.model)
        try:
            if (built := build()) is None:
                return NoBasis("the baseline did not keep its model")
            self._case.runner.unload()
            return self._score.run(built, saved, None).measured
        except (
            Exception
        ) as error:  # The candidate's postprocess may fail in any way on another model's outputs.
            reason = str(error).partition("\n")[0]
            return NoBasis(f"the baseline's model cannot be scored on the candidate's data: {reason}")

    def _note(self, note: str) -> None:
        self.remarks += Judgement(notes=[note])


def _as_bar(score: Score) -> Rescored:
    return Rescored(baseline=score.value, per_sample=score.per_sample)


def _is_worse(score: Score, other: Score) -> bool:
    return (other.value - score.value) * (-1 if score.better == "lower" else 1) > _ROUNDING
