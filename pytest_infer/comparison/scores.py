"""Compares scores with the baseline's, on the same data even where the dataset has changed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pytest_infer.comparison import data
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.methods import method_change
from pytest_infer.comparison.score_basis import Basis, BasisFinder, NoBasis, ScorePass
from pytest_infer.results.measurement import ModelIdentity, Rescored, Scores
from pytest_infer.results.schema import Check
from pytest_infer.verdicts import scores
from pytest_infer.verdicts.stored import new, unjudged
from pytest_infer.wording import figure

_MIN_PASSES, _MAX_PASSES = 4, 10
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

    def check(name: str, repeats: Sequence[float] = ()) -> Check:
        basis = bases[name]
        ids = partial(data.sample_ids, case.runner, finder.indices(basis.shared))
        sides = (basis.ours, basis.theirs, case.tolerances)
        return scores.check(name, result, entry, *sides, repeats=repeats, sample_ids=ids, basis=basis.remark)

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
    return finder.remarks + Judgement([checks[name] for name in measured.gated], notes, rescored=rescored)


def _repeat_while_in_doubt(
    case: ComparedCase,
    outputs_crc: int,
    score: ScorePass,
    finder: BasisFinder,
    bases: Mapping[str, Basis],
    check: Callable[[str, Sequence[float]], Check],
) -> dict[str, list[float]]:
    """Scores a loss or a gain again, and returns the candidate's value in each pass where those vary."""
    changed = [name for name in bases if check(name, ()).verdict in ("regressed", "improved")]
    values = {name: [bases[name].ours.value] for name in changed}

    def in_doubt(name: str) -> bool:
        if (passes := len(values[name])) < _MIN_PASSES:
            return True
        judged, spread = check(name, values[name]), statistics.stdev(values[name])
        plain = (judged.tolerance or 0) - scores.noise_allowance(values[name])
        by_chance = abs(judged.change or 0) <= plain + _CHANCE_DEVIATIONS * spread
        return passes < _MAX_PASSES and judged.verdict == "ok" and not by_chance

    while any(map(in_doubt, changed)):
        case.runner.unload()
        again = score.run(case.runner.own_build, None, None)
        for name in changed:
            values[name].append(finder.value_in(again, name, bases[name]))
        if again.outputs_crc == outputs_crc and all(len(set(each)) == 1 for each in values.values()):
            break
    return {name: each for name, each in values.items() if len(set(each)) > 1}
