"""Judges a case against an entry of the first release by that release's own recipes and metrics.

A better recipe changes the speed and the answers of an unchanged model, and that is no regression.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeVar

from pytest_infer.api.context import Context
from pytest_infer.api.recorder import Judgement, Recorder
from pytest_infer.errors import InferError
from pytest_infer.measure.agreement.outputs import Agreement
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import scores
from pytest_infer.verdicts.scores import Score

_T = TypeVar("_T")
_NOTE = (
    "the baseline's model was derived by an earlier recipe, so the checks against it are on today's model as "
    "that recipe derives it. The next save of the baseline ends that"
)


def like_for_like(context: Context, operation: Callable[[Context], _T]) -> _T:
    """Measures with today's recipe, and for the baseline's checks, again with the baseline's recipe."""
    if (twin := _with_first_recipe(context)) is None:
        return operation(context)
    with closing(twin.runner):
        returned = operation(replace(context, saved=None, always_stores=True))
        context.runner.unload()
        operation(twin)
    checks = twin.recorder.result.checks
    context.recorder.add_judgement(
        Judgement(checks, [_NOTE], covers_runtime=twin.recorder.runtime_judged, supersedes=True)
    )
    return returned


def for_recorded(context: Context, judgement: Judgement) -> Judgement:
    """The test's own code made a recorded metric, so it cannot be taken again with the other recipe."""
    if all(check.verdict != "regressed" for check in judgement.checks) or not _recipes_differ(context):
        return judgement
    message = "not compared: the baseline's model was derived by an earlier recipe. Save the baseline again"
    checks = [
        replace(check, verdict="unjudged", message=message) if check.verdict == "regressed" else check
        for check in judgement.checks
    ]
    return replace(judgement, checks=checks, supersedes=True)


def on_whole_outputs(context: Context, judgement: Judgement, prefix: str, agreement: Agreement) -> Judgement:
    """The first release did not look for lost small values, so its scores are those of whole outputs.

    An entry with no `kl_divergence` of ours also counted a language model's padding.
    """
    entry, result = context.entry, context.recorder.result
    if entry is None:
        return judgement
    is_first = prefix + "worst_sample_cosine" not in entry.metrics and not entry.scored_by
    padded = "kl_divergence" in agreement.scores and prefix + "kl_divergence" not in entry.metrics
    if not (is_first or padded):
        return judgement
    whole = {prefix + n: value for n, value in agreement.worst(whole=is_first, padded=padded)[0].items()}

    def judged(check: Check) -> Check:
        if check.verdict != "regressed" or whole.get(check.metric, check.value) == check.value:
            return check
        sides = (Score(whole[check.metric]), Score.of(entry, check.metric))
        return scores.check(check.metric, result, entry, *sides, context.tolerances)

    checks = [judged(check) for check in judgement.checks]
    return replace(judgement, checks=checks, supersedes=checks != list(judgement.checks))


def _recipes_differ(context: Context) -> bool:
    if (twin := _with_first_recipe(context)) is not None:
        twin.runner.close()
    return twin is not None


def _with_first_recipe(context: Context) -> Context | None:
    """The same case with that recipe and no limits, if the baseline needs it and it gives another model."""
    runner, entry = context.runner, context.entry
    if context.saved is None or entry is None or entry.recipe is not None or not runner.has_model:
        return None
    if context.recorder.ingested or runner.spec.precision == "fp32" or runner.spec.model.keep_float:
        return None
    own = runner.own_build
    if not own.derived or own.sha256 == entry.model_sha256:
        return None
    twin = runner.with_spec(replace(runner.spec, first_recipe=True))
    # If that recipe cannot derive the model, the model is not the baseline's, and is compared as it is.
    with suppress(InferError):
        if twin.own_build.sha256 != own.sha256:
            recorder = Recorder(_unmeasured(context.recorder.result), {}, strict=False)
            return replace(context, runner=twin, recorder=recorder, staging=None, scorings=[])
    return None


def _unmeasured(result: Result) -> Result:
    names = (
        "test",
        "renamed_from",
        "model",
        "backend",
        "source",
        "precision",
        "batch",
        "threads",
        "target",
        "options",
    )
    return Result(id=result.id, **{name: getattr(result, name) for name in names})
