"""Judges the scores of two stored results, where no model can be run again."""

from __future__ import annotations

from dataclasses import replace

from pytest_infer.results.measurement import Score, Scores
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.scores import checks as scores
from pytest_infer.verdicts.scores import groups
from pytest_infer.verdicts.scores.groups import GroupScores
from pytest_infer.verdicts.scores.lost_samples import SampleFacts
from pytest_infer.verdicts.scores.pair import Family, ScorePair
from pytest_infer.verdicts.scores.rule import Rule
from pytest_infer.verdicts.scores.shared_samples import SharedSamples
from pytest_infer.verdicts.tolerances import Tolerances


def checks(new: Result, old: Result, tolerances: Tolerances) -> list[Check]:
    found = []
    for measured in (each for each in new.measurements if isinstance(each, Scores)):
        pairs = {name: _pair(ours, old.scores.get(name)) for name, ours in measured.gated.items()}
        family = Family([pair for pair in pairs.values() if pair], scores.share_of(measured, old))
        found += [_check(name, new, old, tolerances, pair, family) for name, pair in pairs.items()]
        by_group = []
        for name, ours in measured.by_group.items():
            saved = map(old.scores.get, (name, measured.name(str(ours.worst_of))))
            if pair := next(filter(None, (_pair(ours, theirs) for theirs in saved)), None):
                by_group.append(GroupScores(name, new, pair, tolerances))
            elif name in old.scores and _has_fallen(
                Rule(name, new, None, tolerances), ours, old.scores[name]
            ):
                reason = f"{name} has fallen, and two files cannot tell whether that is chance"
                found.append(stored.unjudged(name, reason))
        level = groups.level_of(by_group, family.share)
        found += [each.check(level, SampleFacts()) for each in by_group]
    return found


def _has_fallen(rule: Rule, ours: Score, theirs: Score) -> bool:
    return rule.loss(theirs.value, ours.value) > rule.margin_of_a_group(theirs.value, ours.value)


def _pair(ours: Score, theirs: Score | None) -> ScorePair | None:
    if theirs is None:
        return None
    if ours.on.is_same(theirs.on):
        return ScorePair.of(ours, theirs)
    shared = SharedSamples.of(ours.on, theirs.on)
    return shared.pair(ours, theirs) if shared else None


def _check(
    name: str, new: Result, old: Result, tolerances: Tolerances, pair: ScorePair | None, family: Family
) -> Check:
    if (theirs := scores.saved_score(old, name)) is None:
        return stored.new(name)
    ours = new.scores[name]
    if (same_data := ours.on.is_same(theirs.on)) and pair:
        return scores.check(name, new, old, ours, theirs, tolerances, pair=pair, family=family)
    shared = None if same_data else SharedSamples.of(ours.on, theirs.on)
    if not (shared and (sides := shared.sides(ours, theirs))):
        return scores.check_stored(name, new, old, theirs, tolerances, same_data=same_data)
    check = scores.check(name, new, old, *sides, tolerances, pair=pair, family=family, basis=shared.remark)
    # The gate would score the old model on the new samples. A file cannot, so a fall there stays open.
    is_same_model = ours.by.model and (ours.by.model, ours.by.options) == (theirs.by.model, theirs.by.options)
    if check.fails or is_same_model or len(shared.ours) == ours.on.samples:
        return check
    overall = scores.check(name, new, old, replace(ours, per_sample=None), theirs, tolerances)
    return stored.unjudged(name, scores.other_data(ours, theirs)) if overall.fails else check
