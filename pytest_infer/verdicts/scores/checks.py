"""Compares the candidate's accuracy, and other scores, with a baseline's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pytest_infer.measure.scores.formula import never
from pytest_infer.results.measurement import RIGHT, Score, Scores
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.paired.intervals import student_t
from pytest_infer.verdicts.scores import lost_samples
from pytest_infer.verdicts.scores.lost_samples import SampleFacts
from pytest_infer.verdicts.scores.pair import Family, ScorePair
from pytest_infer.verdicts.scores.rule import ROUNDING, Rule
from pytest_infer.verdicts.stored import emulated, unjudged
from pytest_infer.verdicts.tolerances import Tolerances
from pytest_infer.wording import figure, signed

_NOISE_CONFIDENCE = 0.9998
_NO_FACTS = SampleFacts()


def check_stored(
    metric: str, candidate: Result, saved: Result, theirs: Score, tolerances: Tolerances, *, same_data: bool
) -> Check:
    """Compares a score with a stored one, where nothing can be scored again."""
    ours = candidate.scores[metric]
    if candidate.is_emulator_timing(metric):
        return emulated(metric)
    if not same_data:
        return unjudged(metric, other_data(ours, theirs))
    machines = candidate.machine and saved.machine and differences(candidate.machine, saved.machine)
    if machines and candidate.kind_of(metric) == "timing":
        return unjudged(metric, f"not compared: the baseline was measured under other conditions: {machines}")
    return check(metric, candidate, saved, ours, theirs, tolerances)


def saved_score(entry: Result, metric: str) -> Score | None:
    """An entry's value of a score, or None if it has no such metric."""
    if metric in entry.scores or (holder := entry.measurements.holder_of(metric)) is None:
        return entry.scores.get(metric)
    # A metric that had no direction then was still taken on the data and the model of the scores beside it.
    beside = next(iter(holder.scores.values()), None) if isinstance(holder, Scores) else None
    return replace(beside or Score(value=0), value=entry.metrics[metric], per_sample=None, worst_of=None)


def other_data(ours: Score, theirs: Score) -> str:
    changed = differences(vars(ours.on), vars(theirs.on), ("dataset", "samples"))
    return f"scores are not compared, since the data is not the baseline's: {changed}"


def check(
    metric: str,
    candidate: Result,
    saved: Result,
    ours: Score,
    theirs: Score,
    tolerances: Tolerances,
    *,
    pair: ScorePair | None = None,
    family: Family | None = None,
    repeats: Sequence[float] = (),
    facts: SampleFacts = _NO_FACTS,
    basis: str = "",
) -> Check:
    """Judges two scores on the same data. Without a `pair`, the tolerance is an exact bound.

    `repeats` are all of the candidate's values, if its answers vary. `basis` says where `theirs` is from,
    if it is not the stored value.
    """
    value, before = statistics.fmean(repeats) if repeats else ours.value, theirs.value
    rule_of = partial(Rule, metric, candidate, ours.on.samples)
    rule = rule_of(tolerances.strictest(lambda side: rule_of(side).allowed(before)))
    family = family or Family([pair] if pair else [])
    noise, loss = noise_allowance(repeats), rule.loss(before, value)
    allowed, large = rule.allowed(before) + noise, rule.large_change(before, value)
    is_visible = abs(loss) > allowed or figure(value) != figure(before)
    chance = pair.chance if pair and is_visible else None
    half = chance.half_interval(family.level) if chance else 0.0
    if tolerances.drift and metric in tolerances.accepted:
        allowed += rule_of(tolerances.drift).allowed(before) + min(half, large)

    could_be_chance = (
        chance is not None
        and chance.p_value >= family.level
        and loss <= large + ROUNDING
        and family.has_any(1 if loss > 0 else -1)
    )
    bounds = [each for each in map(rule_of, tolerances.sides) if each.has_exact_tolerance()]
    is_beyond_bound = any(loss > each.allowed(before) + ROUNDING for each in bounds)
    low, high = rule.interval(before, value, half) if chance else (None, None)
    found = Check(
        metric=metric,
        kind="stored",
        verdict="ok",
        value=value,
        baseline=before,
        change=value - before,
        low=low,
        high=high,
        tolerance=allowed,
        p_value=chance.p_value if chance else None,
    )
    values = f"{figure(value)} against the baseline's {figure(before)}{basis} ({signed(value - before)})"
    if useless := rule.switched_off(before):
        return replace(found, verdict="regressed", message=useless)
    if loss > allowed + ROUNDING and pair and chance and could_be_chance and not is_beyond_bound:
        needed = chance.samples_needed(loss, pair.ours.count, family.level)
        message = (
            f"{metric} is not settled: {values} could be chance. {_flips(pair)} "
            f"About {needed:,} samples would settle a drop of this size"
        )
        return replace(found, verdict="inconclusive", message=message)
    if loss > allowed + ROUNDING:
        lines = [
            f"{metric} regressed: {values}, and {signed(math.copysign(allowed, value - before))} is allowed."
        ]
        lost = lost_samples.lost_samples(metric, pair, facts) if pair and not repeats else []
        if repeats:
            lines.append(f"The model's answers vary, so that is the mean of {len(repeats)} passes.")
        elif pair and lost:
            lines += [_flips(pair), *lost_samples.lines(lost)]
        if not basis and (
            changed := differences(candidate.machine | candidate.runtime, saved.machine | saved.runtime)
        ):
            lines.append(f"Answers can differ by machine and runtime, and these do: {changed}.")
        passing = rule.passing(before, loss)
        return replace(
            found, verdict="regressed", passing=passing, lost=lost or None, message="\n  ".join(lines)
        )
    if -loss <= rule.allowed(value) + noise + ROUNDING:
        return found
    if (was := saved.scores.get(metric)) and was.better not in (candidate.scores[metric].better, "neither"):
        message = (
            f"{metric} went from {figure(before)} to {figure(value)}, and the baseline has it "
            f"better when {was.better}. The same change turned its direction round"
        )
        return replace(found, verdict="unjudged", message=message)
    return found if could_be_chance else replace(found, verdict="improved")


def is_beyond_tolerance(check: Check) -> bool:
    """True for a change either way, whether or not it could be chance."""
    return abs(check.change or 0) > (check.tolerance or 0) + ROUNDING


def _flips(pair: ScorePair) -> str:
    lost, gained = int((pair.gains < 0).sum()), int((pair.gains > 0).sum())
    if pair.ours.formula == RIGHT:
        return f"{lost} of {pair.ours.count} samples went from right to wrong, and {gained} the other way."
    # Elsewhere one sample moves the ranks of others, or only some samples were tried.
    if pair.ours.traits is None or pair.ours.traits.mixes is never:
        return f"The two sides were compared on {pair.ours.count} samples."
    return f"{lost} of {pair.ours.count} samples got worse, and {gained} got better."


def share_of(measured: Scores, entry: Result) -> float:
    """One call's part of its case's scores. The baseline knows of those that the test has yet to measure."""
    of_samples = {name for name in entry.gated_scores if entry.scores[name].on.samples}
    return len(measured.gated) / max(1, len(of_samples), len(measured.gated))


def noise_allowance(repeats: Sequence[float]) -> float:
    """How far one stored value may lie from the mean of these by chance alone."""
    if len(repeats) < 2:
        return 0.0
    count = len(repeats)
    return student_t(count - 1, _NOISE_CONFIDENCE) * statistics.stdev(repeats) * math.sqrt(1 + 1 / count)
