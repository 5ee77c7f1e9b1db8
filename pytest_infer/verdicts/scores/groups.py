"""Judges each class and each slice of a score by itself, so that a gain elsewhere hides no loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_infer.measure.scores.formulas import PARTS
from pytest_infer.measure.scores.groups import Group, groups_of, with_groups
from pytest_infer.measure.scores.per_sample import SLICES, SampleValues
from pytest_infer.results.measurement import PackedValues, Rescored
from pytest_infer.results.schema import Check, GroupChange, Result, Verdict
from pytest_infer.verdicts.scores import chance, lost_samples
from pytest_infer.verdicts.scores.lost_samples import SampleFacts
from pytest_infer.verdicts.scores.pair import ScorePair
from pytest_infer.verdicts.scores.rule import ROUNDING, Rule
from pytest_infer.verdicts.stored import unjudged
from pytest_infer.verdicts.tolerances import Tolerances
from pytest_infer.wording import counted, figure, listed, signed

_BY_CLASS = {"right": "recall", "miou": "IoU", "mar": "recall"}
_SHOWN, _WITH_VALUES, _NAMED = 12, 20, 200


@dataclass(frozen=True)
class _Trial:
    """One class or slice that has a score on both sides."""

    group: Group
    pair: ScorePair
    value: float
    before: float

    @property
    def loss(self) -> float:
        return self.pair.sign * (self.before - self.value)


@dataclass(frozen=True)
class GroupScores:
    """The classes of `worst_class`, or the slices of a `worst_slice_` score, on both sides."""

    metric: str
    result: Result
    pair: ScorePair
    tolerances: Tolerances

    @cached_property
    def _differing(self) -> list[tuple[Group, ScorePair]]:
        score, slices = self.result.scores[self.metric], None
        if score.slices and self.pair.differing:
            packed = PackedValues(SLICES, score.slices)
            slices = SampleValues.unpacked(packed, score.on.samples or 0).take(self.pair.positions)
        groups = groups_of(self.pair.ours, slices) if self.pair.differing else []
        return [(group, pair) for group in groups if (pair := self.pair.within(group)).differing]

    @cached_property
    def trials(self) -> list[_Trial]:
        """Those in which some sample differs."""
        return [_Trial(group, pair, *pair.values) for group, pair in self._differing if pair.values]

    def _lost_their_score(self) -> list[str]:
        """Those that have a score only in the baseline, as a correlation has none with constant answers."""
        lacking = ((group, pair) for group, pair in self._differing if pair.values is None)
        return [
            group.title
            for group, pair in lacking
            if pair.evaluate(pair.theirs, pair.positions.tolist()) is not None
        ]

    @cached_property
    def _whole(self) -> str:
        holder = self.result.measurements.holder_of(self.metric)
        assert holder
        return holder.name(str(self.result.scores[self.metric].worst_of))

    def _rule(self, metric: str, tolerances: Tolerances) -> Rule:
        return Rule(metric, self.result, self.pair.ours.count, tolerances)

    def _margin(self, trial: _Trial, side: Tolerances) -> float:
        """The loss that passes under one side's tolerances, however clearly it is shown."""
        own, whole = self._rule(self.metric, side), self._rule(self._whole, side)
        if own.has_exact_tolerance(by_name=True):
            return own.allowed(trial.before)
        margin = own.margin_of_a_group(trial.before, trial.value)
        # What the whole score may lose, every class may lose on top.
        widened = margin + (whole.allowed(trial.before) if whole.has_tolerance else 0)
        if self.metric in side.accepted:
            return max(widened, own.allowed(trial.before) + (margin if self.tolerances.drift else 0))
        return widened

    def _verdict(self, trial: _Trial, level: float) -> Verdict:
        def is_shown() -> bool:
            return trial.pair.chance is not None and trial.pair.chance.p_value < level

        for side in self.tolerances.sides:
            is_exact = self._rule(self.metric, side).has_exact_tolerance(by_name=True)
            if trial.loss > self._margin(trial, side) + ROUNDING and (is_exact or is_shown()):
                return "regressed"
        large = self._rule(self.metric, self.tolerances).margin_of_a_group(trial.before, trial.value)
        return "improved" if -trial.loss > large + ROUNDING and is_shown() else "ok"

    def check(self, level: float, facts: SampleFacts, basis: str = "") -> Check:
        judged = [(trial, self._verdict(trial, level)) for trial in self.trials]
        if all(verdict != "regressed" for _, verdict in judged) and (lacking := self._lost_their_score()):
            where = listed(lacking, _WITH_VALUES)
            return unjudged(
                self.metric, f"{self._whole} has no value in {where}, and the baseline's answers give one"
            )
        # Those that failed come first, and then the largest changes either way.
        judged.sort(key=lambda each: (each[1] != "regressed", each[1] == "ok", -abs(each[0].loss)))
        fallen = [trial for trial, verdict in judged if verdict == "regressed"]
        shown = sorted(judged[:_SHOWN], key=lambda each: (each[1] != "regressed", -each[0].loss))
        if not (shown := [each for each in shown if each[0].loss]):
            return Check(metric=self.metric, kind="stored", verdict="ok", change=0.0)
        changes = [self._change(trial, verdict, level) for trial, verdict in shown]
        worst, first = shown[0][0], changes[0]
        margin = min(self._margin(worst, side) for side in self.tolerances.sides)
        lost = lost_samples.lost_samples(self._whole, worst.pair, facts) if fallen else []
        return Check(
            metric=self.metric,
            kind="stored",
            verdict="regressed" if fallen else "ok",
            value=worst.value,
            baseline=worst.before,
            change=worst.value - worst.before,
            low=first["low"],
            high=first["high"],
            tolerance=margin,
            p_value=worst.pair.chance.p_value if worst.pair.chance else None,
            groups=changes,
            lost=lost or None,
            passing=f"{Rule.rounded_up(worst.loss):g}" if fallen else None,
            message="\n  ".join(self._lines(fallen, margin, basis) + lost_samples.lines(lost))
            if fallen
            else None,
        )

    def _change(self, trial: _Trial, verdict: Verdict, level: float) -> GroupChange:
        half = trial.pair.chance.half_interval(level) if trial.pair.chance else 0.0
        low, high = self._rule(self.metric, self.tolerances).interval(trial.before, trial.value, half)
        return GroupChange(
            title=trial.group.title,
            size=trial.group.size,
            verdict=verdict,
            baseline=trial.before,
            value=trial.value,
            low=low,
            high=high,
        )

    def _lines(self, fallen: Sequence[_Trial], margin: float, basis: str) -> list[str]:
        score = self.result.scores[self.metric]
        figure_name = self._whole if score.slices else _BY_CLASS.get(self.pair.ours.formula, "AP")
        count = counted(len(fallen), *(("slice",) if score.slices else ("class", "classes")))
        lines = [f"{self.metric} regressed: {figure_name} got worse by over {margin:.4g} in {count}{basis}."]
        lines += [
            f"  {each.group.title}: {figure(each.value)} against the baseline's {figure(each.before)} "
            f"({signed(each.value - each.before)}), on {each.group.size}"
            for each in fallen[:_WITH_VALUES]
        ]
        rest = [each.group.title for each in fallen[_WITH_VALUES:]]
        return lines + ([f"  and also {listed(rest, _NAMED)}"] if rest else [])

    def bar(self, level: float) -> Rescored:
        """What a saved baseline is to keep, if not the candidate's values.

        They stay the baseline's, so that small losses add up, except in a group that has clearly improved or
        whose loss was accepted. A gain that could be chance moves nothing, or the luckiest training of each
        class would set its bar.
        """
        score, pair = self.result.scores[self.metric], self.pair
        if not (pair.differing and score.per_sample and score.on.samples):
            return Rescored()
        is_accepted = not self.result.accepted.keys().isdisjoint((self.metric, self._whole))
        rule = self._rule(self.metric, self.tolerances)
        moved = [
            each.group
            for each in self.trials
            if self._verdict(each, level) == "improved"
            or (is_accepted and each.loss > rule.margin_of_a_group(each.before, each.value))
        ]
        traits = pair.ours.traits
        mixes = traits is None or traits.mixes(pair.ours.table, pair.theirs.table)
        overlap = len({each.group.key for each in self.trials}) > 1 or pair.ours.formula == PARTS
        is_whole = pair.ours.count == score.on.samples
        if is_accepted and self._lost_their_score():
            return Rescored()
        if not mixes and (not is_whole or (moved and overlap)):
            stays = not is_accepted and any(each.loss > 0 for each in self.trials)
            return Rescored(stays=stays or None)
        rows = with_groups(pair.theirs, moved, pair.ours) if moved else pair.theirs
        if not is_whole:
            rows = SampleValues.unpacked(score.per_sample, score.on.samples).with_samples(
                pair.positions, rows
            )
        return Rescored(per_sample=rows.packed())


def level_of(scores: Sequence[GroupScores], share: float) -> float:
    """The level for each class and each slice of one call, by Bonferroni's rule over those that differ.

    Tarone's refinement is not used here. Two trainings really do differ by class, and it failed 3% of them.
    """
    return chance.LEVEL * share / max(1, sum(len(each.trials) for each in scores))
