"""After a derived precision breaches a limit on a drop or on agreement, finds a `keep_float` that passes."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from pytest_infer.api.context import Context, Scoring
from pytest_infer.api.drops import Drop
from pytest_infer.comparison.paired.builds import PairedBuilds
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


def advise(context: Context, drops: Sequence[Drop]) -> None:
    """Adds a note to a test that is about to fail."""
    goals = _goals(context, drops)
    breached = [goal for goal in goals if goal.reference and not goal.holds(goal.scoring.measured)]
    if not breached or not context.runner.own_build.derived:
        return
    try:
        context.recorder.note(_Search(context.runner, goals).advice(breached, context.recorder.result.source))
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
    """Derives the case's model with one list after another, and scores each as the test did."""

    def __init__(self, runner: Runner, goals: Sequence[_Goal]) -> None:
        self._runner, self._goals = runner, goals
        self._start_s, self._longest_trial_s = time.monotonic(), 0.0
        self._values: dict[frozenset[str], list[str]] = {}

    def advice(self, breached: Sequence[_Goal], source: str) -> str:
        runner, own = self._runner, self._runner.own_build.spec
        assert breached[0].reference
        layers = [name for name in self._ranked(breached[0].reference) if name not in own.model.keep_float]
        found, finished = fewest(layers, self._passes)
        tried = counted(len(self._values), "list")
        if found is None and not finished:
            return f"no keep_float that passes was found in {tried}; raise --infer-max-duration to search on"
        if found is None:
            return f"no keep_float passes, short of leaving every weighted layer in float ({tried} tried)"
        spec = self._spec(found)
        line = json.dumps(list(spec.model.keep_float), ensure_ascii=False)
        more = "" if finished else ". With a longer --infer-max-duration, a shorter list may be found"
        values = " and ".join(self._values[frozenset(found)])
        cost = (
            self._cost(runner, spec)
            if source == "measured"
            else "What it costs in speed needs the real device"
        )
        return f"Model(..., keep_float={line}) passes, with {values}. {cost}{more}"

    def _ranked(self, reference: Build) -> list[str]:
        from pytest_infer.models.derive.suspects import ranked_layers

        runner, loss_db = self._runner, {}
        with suppress(InferError):
            steps = diagnosis.steps_from(runner, reference, timing_batches(runner)[0])
            loss_db = {step.layer: step.loss_db for step in steps}
        runner.unload()
        return ranked_layers(runner.own_build.spec.model_file(), loss_db)

    def _spec(self, layers: Sequence[str]) -> CaseSpec:
        own = self._runner.own_build.spec
        return replace(own, model=changed(own.model, keep_float=[*own.model.keep_float, *layers]))

    def _passes(self, layers: Sequence[str]) -> bool:
        runner, start_s = self._runner, time.monotonic()
        expected_s = self._longest_trial_s or runner.own_build.build_ms / 1e3
        if start_s - self._start_s + expected_s > (1 - _TIMING_SHARE) * runner.settings.max_duration_s:
            raise OutOfTime
        runner.progress(f"trying {counted(len(layers), 'layer')} in float")
        values = self._values[frozenset(layers)] = []
        try:
            # The trials would fill the cache, whose entries a live run cannot evict.
            with runner.session.temporary_folder() as cache:
                return self._keeps_limits(runner.build(self._spec(layers), cache), values)
        except InferError:
            return False
        finally:
            self._longest_trial_s = max(self._longest_trial_s, time.monotonic() - start_s)

    def _keeps_limits(self, build: Build, values: list[str]) -> bool:
        passes: dict[int, Scores] = {}
        for goal in self._goals:
            if id(goal.scoring) not in passes:
                passes[id(goal.scoring)] = goal.scoring.repeat(build)
            if not goal.holds(measured := passes[id(goal.scoring)]):
                return False
            values.append(f"{goal.limit.metric} {figure(goal.value(measured) or 0)}")
        return True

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
