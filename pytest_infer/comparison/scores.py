"""Compares scores with the baseline's, on the same data even where the dataset has changed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pytest_infer.comparison import data
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.methods import method_change
from pytest_infer.comparison.sample_facts import facts_of
from pytest_infer.comparison.score_basis import Basis, BasisFinder, NoBasis, ScorePass
from pytest_infer.results.measurement import ModelIdentity, Rescored, Scores
from pytest_infer.results.schema import Check
from pytest_infer.verdicts.scores import checks as scores
from pytest_infer.verdicts.scores import groups
from pytest_infer.verdicts.scores.groups import GroupScores
from pytest_infer.verdicts.scores.lost_samples import SampleFacts
from pytest_infer.verdicts.scores.pair import Family
from pytest_infer.verdicts.stored import new, unjudged
from pytest_infer.wording import figure

_MIN_PASSES, _MAX_PASSES = 4, 10
_PROBED_SAMPLES = 200
# A change within this many standard deviations will not become a verdict with more passes.
_CHANCE_DEVIATIONS = 2


def judge_once(case: ComparedCase, measured: Scores) -> Judgement:
    """Judges values that cannot be taken again: recorded metrics, and those of a log."""
    if (match := case.baseline.match()) is None:
        return Judgement()
    result, entry = case.result, match.entry
    if entry is None:
        return Judgement([match.without_entry(name) for name in measured.gated])
    if entry.batch != result.batch and result.renamed_from:
        reason = f"is not compared: the baseline has it only at batch {entry.batch}"
        return Judgement(
            [
                unjudged(name, f"{name} {reason}") if name in entry.scores else new(name)
                for name in measured.gated
            ]
        )
    return sum((_judge_recorded(case, measured, name) for name in measured.gated), Judgement())


def _judge_recorded(case: ComparedCase, measured: Scores, name: str) -> Judgement:
    result, entry = case.result, case.entry
    assert entry
    saved, theirs = entry.measurements.holder_of(name), scores.saved_score(entry, name)
    if saved is None or theirs is None:
        return Judgement([new(name)])
    # Only a derived model has a recipe, and the test has then built it already.
    own = case.runner.own_build.sha256 if result.recipe else None
    ours = ModelIdentity(model=own, source=result.source_sha256, options=result.options)
    change = method_change(case, (measured, saved), (ours, entry.timed_model))
    if change and change.is_same_model:
        return Judgement([new(name)]) + change.renewed
    same_data = case.baseline.same_samples or data.is_same_data(
        case.runner, result.scores[name].on, theirs.on
    )
    check = scores.check_stored(name, result, entry, theirs, case.tolerances, same_data=same_data)
    stays = same_data and not result.scores[name].on.is_same(theirs.on) and case.baseline.is_stored
    judgement = Judgement([check], rescored={name: Rescored(baseline=theirs.value)} if stays else {})
    return judgement + change.as_it_is if change else judgement


def judge(case: ComparedCase, measured: Scores, outputs_crc: int, score: ScorePass) -> Judgement:
    """Judges `accuracy()` or `agreement()`, which can `score` either side again."""
    result, entry = case.result, case.entry
    if entry is None:
        return judge_once(case, measured)
    finder = BasisFinder(case, entry, measured, score)
    checks: dict[str, Check] = {}
    bases: dict[str, Basis] = {}
    for name in measured.gated:
        try:
            bases[name] = finder.basis(name)
        except NoBasis as lack:
            checks[name] = unjudged(name, str(lack)) if name in entry.metrics else new(name)

    facts = facts_of(case.runner, score.log)
    pairs = {name: finder.pair(name, each.ours, each.theirs, each.shared) for name, each in bases.items()}
    family = Family([pair for pair in pairs.values() if pair], scores.share_of(measured, entry))

    def check(name: str, repeats: Sequence[float] = ()) -> Check:
        basis = bases[name]
        sides = (result, entry, basis.ours, basis.theirs, case.tolerances)
        return scores.check(
            name, *sides, pair=pairs[name], family=family, repeats=repeats, facts=facts, basis=basis.remark
        )

    by_group = _judge_groups(case, measured, finder, bases, facts, checks)
    repeats = _repeat_while_in_doubt(case, outputs_crc, score, finder, bases, check)
    checks |= {name: check(name, repeats.get(name, ())) for name in bases}
    rescored = {name: basis.bar for name, basis in bases.items() if basis.bar}
    notes = []
    for name, values in repeats.items():
        if bases[name].shared is None:
            rescored[name] = replace(rescored.get(name, Rescored()), mean=statistics.fmean(values))
        notes.append(
            f"the model's answers vary: {name} was {figure(min(values))} to {figure(max(values))} in "
            f"{len(values)} passes, and its change is judged against that spread"
        )
    whole = Judgement([checks[name] for name in measured.gated], notes, rescored=rescored)
    return finder.remarks + whole + by_group


def _judge_groups(
    case: ComparedCase,
    measured: Scores,
    finder: BasisFinder,
    bases: Mapping[str, Basis],
    facts: SampleFacts,
    lacking: Mapping[str, Check],
) -> Judgement:
    """Judges the classes and the slices of each score. `lacking` has the checks of those with no basis."""
    entry, checks, rescored = case.entry, [], {}
    assert entry
    ways: dict[str, dict[str, GroupScores]] = {}
    for name, score in measured.by_group.items():
        basis = bases.get(whole := measured.name(str(score.worst_of)))
        if basis is None and name in entry.scores and whole in lacking:
            checks.append(replace(lacking[whole], metric=name))
        if basis is None or basis.theirs is basis.ours:
            continue
        if found := finder.group_pairs(name, whole, basis):
            ways[name] = {
                remark: GroupScores(name, case.result, pair, case.tolerances) for pair, remark in found
            }
        elif name in entry.scores and score.per_sample:
            reason = f"{name} cannot be compared, since the baseline has no values for these samples"
            checks.append(unjudged(name, reason))
        elif name not in entry.scores:
            checks.append(new(name))
    level = groups.level_of(
        [each for found in ways.values() for each in found.values()], scores.share_of(measured, entry)
    )
    for name, by_remark in ways.items():
        judged = [each.check(level, facts, remark) for remark, each in by_remark.items()]
        checks.append(max(judged, key=lambda check: (check.fails, abs(check.change or 0))))
        rescored[name] = next(iter(by_remark.values())).bar(level)
    return Judgement(checks, rescored=rescored)


def _may_vary(case: ComparedCase, score: ScorePass) -> bool:
    """False if two fresh loads give the same outputs on the first samples, which spares a second pass."""
    runner = case.runner
    if len(indices := data.scored_indices(runner)) <= 2 * _PROBED_SAMPLES:
        return True
    runner.unload()
    try:
        one, other = (score.run(runner.own_build, None, indices[:_PROBED_SAMPLES]) for _ in range(2))
    except Exception:  # The user's metric may fail in any way on only some of the samples.
        return True
    return one.outputs_crc != other.outputs_crc


def _repeat_while_in_doubt(
    case: ComparedCase,
    outputs_crc: int,
    score: ScorePass,
    finder: BasisFinder,
    bases: Mapping[str, Basis],
    check: Callable[[str, Sequence[float]], Check],
) -> dict[str, list[float]]:
    """Scores a loss or a gain again, and returns the candidate's value in each pass where those vary."""
    first = {name: check(name, ()) for name in bases}
    changed = [name for name, each in first.items() if each.verdict in ("regressed", "improved")]
    # A model whose answers vary would otherwise have its luckiest pass saved as the bar.
    by_chance = [
        name for name, each in first.items() if name not in changed and scores.is_beyond_tolerance(each)
    ]
    if score.is_repeatable:
        return {}
    if by_chance and (changed or _may_vary(case, score)):
        changed += by_chance
    values = {name: [bases[name].ours.value] for name in changed}

    def in_doubt(name: str) -> bool:
        if (passes := len(values[name])) < _MIN_PASSES:
            return True
        judged, spread = check(name, values[name]), statistics.stdev(values[name])
        plain = (judged.tolerance or 0) - scores.noise_allowance(values[name])
        is_noise = abs(judged.change or 0) <= plain + _CHANCE_DEVIATIONS * spread
        return passes < _MAX_PASSES and judged.verdict == "ok" and not is_noise

    while any(map(in_doubt, changed)):
        case.runner.unload()
        again = score.run(case.runner.own_build, None, None)
        for name in changed:
            values[name].append(finder.value_in(again, name, bases[name]))
        if again.outputs_crc == outputs_crc and all(len(set(each)) == 1 for each in values.values()):
            break
    return {name: each for name, each in values.items() if len(set(each)) > 1}
