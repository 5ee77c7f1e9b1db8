"""After a derived precision breaches a limit on a score, finds a `calibrator` or `keep_float` that passes."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from pytest_infer.api.context import Context, Scoring
from pytest_infer.api.drops import Drop
from pytest_infer.comparison.paired.builds import PairedBuilds
from pytest_infer.engine import variants
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.errors import InferError
from pytest_infer.measure import diagnosis
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.fewest import OutOfTime, fewest
from pytest_infer.measure.paired.pair import WHOLE
from pytest_infer.models.model import changed
from pytest_infer.results.measurement import Scores
from pytest_infer.verdicts import limits
from pytest_infer.verdicts.limits import Limit
from pytest_infer.verdicts.paired.intervals import Sample
from pytest_infer.verdicts.paired.typical import MIN_PAIRS
from pytest_infer.wording import counted, figure

_CALIBRATORS = ("percentile", "percentile:99.999", "percentile:99.9", "entropy", "minmax")
_CALLS_A_PAIR = 5
# This share of the time is kept for timing the list that was found.
_TIMING_SHARE = 0.15


@dataclass(frozen=True)
class _Goal:
    """A limit that a list must keep, and how to read its metric from a pass over the data."""

    limit: Limit
    scoring: Scoring
    value: Callable[[Scores], float | None]
    reference: Build | None

    def holds(self, measured: Scores) -> bool:
        return (value := self.value(measured)) is not None and limits.judge(self.limit, value).verdict == "ok"

    def shortfall(self, measured: Scores) -> float:
        """How far it is from its limit, as a share of that."""
        if (value := self.value(measured)) is None:
            return math.inf
        return 0.0 if self.holds(measured) else abs(value - self.limit.value) / (abs(self.limit.value) or 1)


@dataclass(frozen=True)
class _Trial:
    """How one choice of calibrator and layers did."""

    calibrator: str
    layers: Sequence[str]
    shortfall: float
    values: str


def advise(context: Context, drops: Sequence[Drop]) -> None:
    """Adds a note to a test that is about to fail."""
    goals = _goals(context, drops)
    breached = [goal for goal in goals if not goal.holds(goal.scoring.measured)]
    runner = context.runner
    if not breached or not (runner.own_build.derived or runner.own_build.takes_calibrator):
        return
    try:
        if (reference := next((goal.reference for goal in breached if goal.reference), None)) is None:
            reference = runner.build(variants.reference(runner, runner.spec.model, None))
            if not breached[0].holds(breached[0].scoring.repeat(reference)):
                context.recorder.note(f"the model breaches {breached[0].limit} in fp32 too")
                return
        context.recorder.note(_Search(runner, goals).advice(reference, context.recorder.result.source))
    except InferError as error:
        context.recorder.note(f"no keep_float can be suggested: {str(error).splitlines()[0]}")


def _goals(context: Context, drops: Sequence[Drop]) -> list[_Goal]:
    """The limits that a list must keep: those on drops, and those on the scores themselves."""
    goals = []
    for limit in context.recorder.limits:
        goals += [
            _Goal(limit, each.scoring, each.of, each.reference) for each in drops if each.name == limit.metric
        ]
        goals += [
            _Goal(limit, scoring, _reader(name), scoring.reference)
            for scoring in context.scorings
            for name in scoring.measured.metrics
            if scoring.measured.name(name) == limit.metric
        ]
    return goals


def _reader(metric: str) -> Callable[[Scores], float | None]:
    return lambda measured: measured.metrics.get(metric)


class _Search:
    """Derives the case's model with each calibrator, and then with one list of layers after another.

    Each is scored as the test did. The lists are tried with the calibrator that came closest.
    """

    def __init__(self, runner: Runner, goals: Sequence[_Goal]) -> None:
        self._runner, self._goals = runner, goals
        self._start_s, self._longest_trial_s = time.monotonic(), 0.0
        self._calibrator = runner.own_build.spec.model.calibrator
        own = self._judged(self._calibrator, [], lambda scoring: scoring.measured)
        self._trials = [own]

    def advice(self, reference: Build, source: str) -> str:
        own, finished = self._runner.own_build, True
        try:
            self._try_calibrators()
        except OutOfTime:
            finished = False
        best = min(self._trials, key=lambda trial: trial.shortfall)
        if not best.shortfall:
            return f"{self._model(best)} passes, with {best.values}"
        if finished and own.derived:
            self._calibrator = best.calibrator
            layers = [name for name in self._ranked(reference) if name not in own.spec.model.keep_float]
            found, finished = fewest(layers, lambda chosen: self._passes(self._calibrator, chosen))
            if found is not None:
                trial = next(each for each in self._trials if set(each.layers) == set(found))
                cost = (
                    self._cost(self._runner, self._spec(trial.calibrator, found))
                    if source == "measured"
                    else "What it costs in speed needs the real device"
                )
                more = "" if finished else ". With a longer --infer-max-duration, a shorter list may be found"
                return (
                    f"{self._model(replace(trial, layers=found))} passes, with {trial.values}. {cost}{more}"
                )
        best, tried = (
            min(self._trials, key=lambda trial: trial.shortfall),
            counted(len(self._trials) - 1, "try", "tries"),
        )
        outcome = (
            f"no calibrator or keep_float passes, short of leaving every weighted layer in float ({tried})"
            if finished
            else f"no calibrator or keep_float that passes was found in {tried}; raise --infer-max-duration "
            "to search on"
        )
        closest = "the model as it is" if best is self._trials[0] else self._model(best)
        return f"{outcome}. The best was {closest}, with {best.values}"

    def _try_calibrators(self) -> None:
        own = self._runner.own_build
        # A model that is quantised dynamically has no ranges, and a calibrator would only cost it accuracy.
        if own.takes_calibrator and own.is_calibrated:
            any(self._passes(each, []) for each in _CALIBRATORS if each != self._calibrator)

    def _model(self, trial: _Trial) -> str:
        model = self._spec(trial.calibrator, trial.layers).model
        chosen: dict[str, object] = (
            {"calibrator": model.calibrator} if trial.calibrator != self._trials[0].calibrator else {}
        )
        chosen |= {"keep_float": list(model.keep_float)} if trial.layers else {}
        arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in chosen.items())
        return f"Model(..., {', '.join(arguments)})"

    def _ranked(self, reference: Build) -> list[str]:
        from pytest_infer.models.derive.suspects import ranked_layers

        runner, loss_db = self._runner, {}
        with suppress(InferError):
            steps = diagnosis.steps_from(runner, reference, timing_batches(runner)[0])
            loss_db = {step.layer: step.loss_db for step in steps}
        runner.unload()
        return ranked_layers(runner.own_build.spec.model_file(), loss_db)

    def _spec(self, calibrator: str, layers: Sequence[str]) -> CaseSpec:
        own = self._runner.own_build.spec
        model = changed(own.model, keep_float=[*own.model.keep_float, *layers], calibrator=calibrator)
        return replace(own, model=model)

    def _passes(self, calibrator: str, layers: Sequence[str]) -> bool:
        runner, start_s = self._runner, time.monotonic()
        expected_s = self._longest_trial_s or runner.own_build.build_ms / 1e3
        is_late = start_s - self._start_s + expected_s > (1 - _TIMING_SHARE) * runner.settings.max_duration_s
        # A percentile mends the worst losses, so it is tried however long that takes.
        if is_late and (layers or len(self._trials) > 1):
            raise OutOfTime
        runner.progress(f"trying {calibrator} with {counted(len(layers), 'layer')} in float")
        try:
            # The trials would fill the cache, whose entries a live run cannot evict.
            with runner.session.temporary_folder() as cache:
                build = runner.build(self._spec(calibrator, layers), cache)
                trial = self._judged(calibrator, layers, lambda scoring: scoring.repeat(build))
        except InferError:
            trial = _Trial(calibrator, layers, math.inf, "")
        self._trials.append(trial)
        self._longest_trial_s = max(self._longest_trial_s, time.monotonic() - start_s)
        return not trial.shortfall

    def _judged(self, calibrator: str, layers: Sequence[str], score: Callable[[Scoring], Scores]) -> _Trial:
        scorings = {id(goal.scoring): goal.scoring for goal in self._goals}
        passes = {key: score(scoring) for key, scoring in scorings.items()}
        found = [(goal, passes[id(goal.scoring)]) for goal in self._goals]
        values = " and ".join(f"{goal.limit.metric} {figure(goal.value(each) or 0)}" for goal, each in found)
        return _Trial(calibrator, list(layers), sum(goal.shortfall(each) for goal, each in found), values)

    def _cost(self, runner: Runner, spec: CaseSpec) -> str:
        batches, log_ratios = timing_batches(runner), list[float]()
        with closing(PairedBuilds.on_batches(runner, runner.build(spec), (batches, batches))) as sides:
            while len(log_ratios) < 2 or (len(log_ratios) < 2 * MIN_PAIRS and not self._is_late()):
                log_ratios.append(-sides.pair(_CALLS_A_PAIR)[WHOLE].log_ratio)
        seen = Sample.of(log_ratios).fixed()
        change, low, high = (f"{ratio - 1:+.0%}" for ratio in (seen.ratio, seen.low, seen.high))
        return f"Its cost in speed: the time of a call changes by {change} ({low} to {high})"

    def _is_late(self) -> bool:
        return time.monotonic() - self._start_s > self._runner.settings.max_duration_s
