"""Measures how far a score is below the reference's, for limits such as `max_top1_drop`."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_infer.api import scores
from pytest_infer.api.context import Context, Scoring
from pytest_infer.engine import variants
from pytest_infer.engine.spec import Build
from pytest_infer.errors import InputError
from pytest_infer.results.measurement import Score, Scores
from pytest_infer.results.metrics import built_in
from pytest_infer.verdicts.limits import DROP, Limit
from pytest_infer.wording import figure

# 0.935 - 0.925 is a little over 0.01 in floating point, and must keep a limit of 0.01.
_DIGITS = 12


@dataclass(frozen=True)
class Drop:
    """How to work out one score's drop. A gain is a negative drop."""

    scoring: Scoring
    metric: str
    """The score's name without its label."""
    reference: Build
    reference_value: float

    @property
    def name(self) -> str:
        return self.scoring.measured.name(self.metric) + DROP

    def of(self, measured: Scores) -> float:
        loss = self.reference_value - float(measured.metrics[self.metric])
        return round(-loss if measured.scores[self.metric].better == "lower" else loss, _DIGITS) + 0.0


def measure(context: Context) -> list[Drop]:
    """Records each drop that has a limit, once the test has ended and has not recorded that name itself."""
    recorder, drops = context.recorder, []
    wanted = [each for each in recorder.limits if each.metric not in recorder.result.metrics]
    for scoring in context.scorings:
        measured = scoring.measured
        limits = {
            each: name
            for each in wanted
            for name in measured.scores
            if each.metric == measured.name(name) + DROP
        }
        if not limits:
            continue
        for limit, name in limits.items():
            _require_usable(limit, name, measured)
        reference = scoring.reference or _reference(context, measured.label)
        context.runner.unload()
        is_itself = context.runner.own_build.runs_as(reference)
        theirs = measured if is_itself else scoring.repeat(reference)
        found = [
            Drop(scoring, name, reference, float(theirs.metrics[name]))
            for name in dict.fromkeys(limits.values())
        ]
        values = Scores(
            operation="drop",
            label=measured.label,
            # A baseline compares the score itself.
            scores={drop.metric + DROP: Score(value=drop.of(measured), better="neither") for drop in found},
        )
        recorder.add(values, scores.limits_on_itself(context, reference, values))
        for drop in (each for each in found if recorder.fails([each.name])):
            recorder.note(
                f"{measured.name(drop.metric)} is {figure(measured.metrics[drop.metric])}, and that of the "
                f"reference, {reference}, is {figure(drop.reference_value)}"
            )
        drops += found
    return drops


def _reference(context: Context, label: str) -> Build:
    """The reference of the test's `agreement()` under the same label, or else the default one."""
    for scoring in context.scorings:
        if scoring.reference and scoring.measured.label == label:
            return scoring.reference
    spec = variants.reference(context.runner, context.runner.spec.model, None)
    built, engine = scores.load_reference(context, spec, None)
    engine.close()
    return built


def _require_usable(limit: Limit, metric: str, measured: Scores) -> None:
    if measured.scores[metric].better == "neither":
        raise InputError(f"{limit} needs to know which way {metric} is better. Give accuracy() better=.")
    info = built_in(metric)
    if (
        limit.bound == "max"
        and limit.value >= 1
        and info
        and info.unit == "share"
        and measured.metrics[metric] <= 1
    ):
        raise InputError(f"{limit} would let {metric} fall to 0, since it is a fraction. One point is 0.01.")
