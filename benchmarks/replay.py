"""Puts stored outputs through the gate's own scoring and rules, with no engine and no pytest."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_infer.datasets.samples import Batch
from pytest_infer.measure.scores.accuracy import Scorer
from pytest_infer.measure.scores.own_metrics import OwnMetrics
from pytest_infer.measure.scores.per_sample import by_formula
from pytest_infer.measure.scores.stored import stored_scores, with_values
from pytest_infer.results.measurement import ScoredOn, Scores
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.scores import checks, groups
from pytest_infer.verdicts.scores.lost_samples import SampleFacts
from pytest_infer.verdicts.scores.pair import Family, ScorePair
from pytest_infer.verdicts.tolerances import Tolerances


class Pass(NamedTuple):
    result: Result
    own: OwnMetrics


def scored(metrics, samples, better="higher"):
    """`samples` are pairs of a prediction and a label. `better` is the direction of any callable."""
    scorer = Scorer(metrics, lambda outputs, meta: outputs["y"])
    predictions, labels = zip(*samples, strict=True)
    scorer.add(Batch({}, len(labels), labels, [{"id": ""}] * len(labels)), {"y": predictions})
    found = scorer.finish()
    scores = with_values(
        stored_scores(found, dict.fromkeys(found.values, better)), found, 0, with_texts=False
    )
    on, result = ScoredOn(dataset="data", samples=len(labels)), Result(id="replay")
    result.add(
        Scores(operation="accuracy", scores={name: replace(each, on=on) for name, each in scores.items()})
    )
    return Pass(result, found.own)


def judged(new, old, as_result=False):
    """The checks of one pass against another, or the result that a save would take."""
    ours, theirs, tolerances = replace(new.result), old.result, Tolerances()

    def pair_of(name):
        evaluate = partial(new.own.value_of, name) if name in new.own.by_name else by_formula
        return ScorePair.of(ours.scores[name], theirs.scores[name], None, evaluate)

    pairs = {name: pair_of(name) for name in ours.gated_scores}
    family = Family([pair for pair in pairs.values() if pair])
    ours.checks = [
        checks.check(
            name, ours, theirs, ours.scores[name], theirs.scores[name], tolerances, pair=pair, family=family
        )
        for name, pair in pairs.items()
    ]
    if "worst_class" in ours.scores:
        classes = groups.GroupScores("worst_class", ours, pair_of("worst_class"), tolerances)
        level = groups.level_of([classes], 1)
        ours.checks.append(classes.check(level, SampleFacts()))
        if as_result:
            bar = classes.bar(level)
            ours.measurements = ours.measurements.with_score("worst_class", rescored=bar)
    return ours if as_result else ours.checks
