"""The one rule for an entry that another version of a method or of a recipe made.

A better formula or recipe changes the figures of an unchanged model, and that is no regression. So:

1. If the user's model is provably the entry's, there is nothing to compare, and the entry is renewed.
2. Otherwise the model that the baseline kept is measured again, by the present method and recipe.
3. If the baseline lacks that model, the entry is compared as it is, and a note says so.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_infer.comparison import kept_builds
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InferError
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.model import changed
from pytest_infer.results.measurement import Measurement, ModelIdentity


@dataclass(frozen=True)
class MethodChange:
    """How one of the entry's measurements was made otherwise than the candidate's."""

    of_recipe: bool
    """True if another recipe derived its model. Otherwise only the way of measuring differs."""
    is_same_model: bool
    saved: ModelIdentity

    def present_build(self, case: ComparedCase) -> Build | None:
        """The baseline's model as the present recipe builds it, or None if it cannot be had."""
        runner, saved = case.runner, self.saved
        if (path := case.baseline.kept_model(saved.source if self.of_recipe else saved.model)) is None:
            return None
        if not self.of_recipe:
            return kept_builds.from_kept(runner, runner.spec, path, saved.options)
        model = changed(runner.spec.model, keep_float=saved.keep_float, calibrator=saved.calibrator or MINMAX)
        spec = replace(runner.spec, model=model)
        try:
            return kept_builds.from_source(runner, spec, path, saved.options)
        except InferError:
            return None

    @property
    def renewed(self) -> Judgement:
        return self._noted("from this same model, so the next save renews it")

    @property
    def measured_again(self) -> Judgement:
        return self._noted("so its model was measured again by the present one")

    @property
    def as_it_is(self) -> Judgement:
        return self._noted(
            "and is compared as it is, since its model cannot be measured by the present one. A change may "
            "come from that alone: if your model is unchanged, save this case again"
        )

    def _noted(self, ending: str) -> Judgement:
        what = "recipe for its precision" if self.of_recipe else "method of measuring"
        note = f"the baseline's entry was made by another {what}, {ending}"
        return Judgement(notes=[note], supersedes=self.of_recipe)


def method_change(
    case: ComparedCase, sides: tuple[Measurement, Measurement], models: tuple[ModelIdentity, ModelIdentity]
) -> MethodChange | None:
    """None if both were made alike. Each pair has the candidate's, then the baseline's."""
    (measured, saved), (ours, theirs), result, entry = sides, models, case.result, case.entry
    assert entry
    same_file = bool(ours.model) and ours.model == theirs.model
    # A recipe that gives the very same file has changed nothing. Other rows keep only the user's own file.
    of_recipe = bool(result.recipe and entry.recipe and result.recipe != entry.recipe) and not (
        same_file and result.source == "measured"
    )
    if not of_recipe and (measured.operation != saved.operation or measured.method == saved.method):
        return None
    # The file of a `.py` model does not show what it imports, so code is never provably the same.
    same_source = bool(ours.model and ours.source) and ours.source == theirs.source
    same_source = same_source and ours.is_derived_like(theirs)
    return MethodChange(
        of_recipe,
        (same_file or same_source) and ours.options == theirs.options and not result.pipeline,
        theirs,
    )
