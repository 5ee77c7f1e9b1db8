"""Compares the candidate's accuracy, and other scores, with a baseline's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_infer.results.measurement import PackedValues, Score, Scores
from pytest_infer.results.metrics import built_in, split_label
from pytest_infer.results.schema import Check, Result, Verdict
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.paired.intervals import student_t
from pytest_infer.verdicts.stored import emulated, unjudged
from pytest_infer.verdicts.tolerances import Tolerances, flag_advice, rounded_up_percent
from pytest_infer.wording import figure, listed, signed

_DEFAULT_TOLERANCE = 0.001
# A recorded timing is a single value from a noisy machine. A size hardly varies.
_TIMING_TOLERANCE, _SIZE_TOLERANCE = 0.5, 0.25
# A smaller tolerance can exceed a score that is near 0 without being a mistake.
_LARGE_TOLERANCE = 0.5
_NOISE_CONFIDENCE = 0.9998
_MAX_DB, _TINY = 200, 1e-300
_NAMED_SAMPLES = 10
_MAX_SAMPLES = 10**7
_ROUNDING = 1e-9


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
    return replace(beside or Score(value=0), value=entry.metrics[metric], per_sample=None)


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
    repeats: Sequence[float] = (),
    sample_ids: Callable[[], Sequence[str]] = tuple,
    basis: str = "",
) -> Check:
    """Judges two scores on the same data.

    `repeats` are all of the candidate's values, if its answers vary. `basis` says where `theirs` is from,
    if it is not the stored value.
    """
    value, before = statistics.fmean(repeats) if repeats else ours.value, theirs.value
    rule_of = partial(_Rule, metric, candidate, ours.on.samples)
    rule = rule_of(tolerances.strictest(lambda side: rule_of(side).allowed(before)))
    noise = noise_allowance(repeats)
    allowed, loss = rule.allowed(before) + noise, rule.loss(before, value)
    if tolerances.drift and metric in tolerances.accepted:
        allowed += rule_of(tolerances.drift).allowed(before)
    verdict: Verdict = "ok"
    message = passing = None
    if useless := rule.switched_off(before):
        verdict, message = "regressed", useless
    elif loss > allowed + _ROUNDING:
        verdict, passing = "regressed", rule.passing(before, loss)
        lines = [
            f"{metric} regressed: {figure(value)} against the baseline's {figure(before)}{basis} "
            f"({signed(value - before)}), and {signed(math.copysign(allowed, value - before))} is allowed."
        ]
        if repeats:
            lines.append(f"The model's answers vary, so that is the mean of {len(repeats)} passes.")
        elif ours.right and theirs.right and ours.on.samples:
            ids = sample_ids() or [str(position) for position in range(min(ours.on.samples, _MAX_SAMPLES))]
            lines.append(_flips(ours.right, theirs.right, ids))
        if not basis and (
            changed := differences(candidate.machine | candidate.runtime, saved.machine | saved.runtime)
        ):
            lines.append(f"Answers can differ by machine and runtime, and these do: {changed}.")
        message = "\n  ".join(lines + ([rule.advice(passing)] if passing else []))
    elif -loss > rule.allowed(value) + noise + _ROUNDING:
        verdict = "improved"
        if (was := saved.scores.get(metric)) and was.better not in (
            candidate.scores[metric].better,
            "neither",
        ):
            verdict = "unjudged"
            message = (
                f"{metric} went from {figure(before)} to {figure(value)}, and the baseline has it "
                f"better when {was.better}. The same change turned its direction round"
            )
    return Check(
        metric=metric,
        kind="stored",
        verdict=verdict,
        value=value,
        baseline=before,
        change=value - before,
        tolerance=allowed,
        passing=passing,
        message=message,
    )


def noise_allowance(repeats: Sequence[float]) -> float:
    """How far one stored value may lie from the mean of these by chance alone."""
    if len(repeats) < 2:
        return 0.0
    count = len(repeats)
    return student_t(count - 1, _NOISE_CONFIDENCE) * statistics.stdev(repeats) * math.sqrt(1 + 1 / count)


@dataclass(frozen=True)
class _Rule:
    """How much one metric may get worse, by its kind."""

    metric: str
    result: Result
    samples: int | None
    tolerances: Tolerances

    @property
    def _higher(self) -> bool:
        return self.result.scores[self.metric].better == "higher"

    @property
    def _is_relative(self) -> bool:
        return self.result.kind_of(self.metric) != "score"

    @property
    def _is_agreement_db(self) -> bool:
        prefix, plain = split_label(self.metric)
        return plain == "sqnr_db" and prefix + "cosine" in self.result.scores

    @property
    def _is_perplexity(self) -> bool:
        return split_label(self.metric)[1] == "perplexity"

    def loss(self, before: float, value: float) -> float:
        return before - value if self._higher else value - before

    def allowed(self, before: float) -> float:
        """The loss that passes, in the metric's own unit."""
        if own := self.tolerances.by_metric.get(self.metric):
            return own.of(before)
        if self._is_relative:
            share = _SIZE_TOLERANCE
            if self.result.kind_of(self.metric) == "timing" or split_label(self.metric)[1].endswith("_ms"):
                share = _TIMING_TOLERANCE if self.tolerances.stored is None else self.tolerances.stored
            # A rate may fall by as much as makes the time that much longer.
            return abs(before) * (share / (1 + share) if self._higher else share) or _DEFAULT_TOLERANCE
        tolerance = _DEFAULT_TOLERANCE if self.tolerances.accuracy is None else self.tolerances.accuracy
        if self._is_agreement_db:
            # At an equal scale, half the squared relative error is 1 - cosine, so one tolerance suits both.
            return before + 10 * math.log10(10 ** (-max(before, -_MAX_DB) / 10) + 2 * tolerance or _TINY)
        if self._is_perplexity:
            # The tolerance is that of the loss, whose exponential this is.
            return max(tolerance, abs(before) * math.expm1(min(tolerance, 1)))
        info = built_in(self.metric)
        if self.tolerances.accuracy is None and self.samples and self.samples > 1 and info and info.counted:
            return max(tolerance, 1 / self.samples)
        return tolerance

    def switched_off(self, before: float) -> str | None:
        """A failure's message, if the user's tolerance lets a fraction fall all the way to 0."""
        info, allowed = built_in(self.metric), self.allowed(before)
        own = self.tolerances.by_metric.get(self.metric)
        is_fraction = self._higher and (0 < before <= 1 or (before == 0 and info and info.unit == "share"))
        if self._is_relative or self._is_agreement_db or not (own or self.tolerances.accuracy):
            return None
        all_of_it = own and own.relative and own.amount >= 1 and before > 0
        if not is_fraction or (allowed < max(before, _LARGE_TOLERANCE) and not all_of_it):
            return None
        return (
            f"{self.metric} cannot be judged: it is {figure(before)} in the baseline, and a tolerance of "
            f"{allowed:g} would let it fall to 0. One point is 0.01. To loosen one metric alone, give the "
            'infer marker tolerances={"METRIC": ...}.'
        )

    def passing(self, before: float, loss: float) -> str | None:
        """The smallest tolerance that would pass, unless that would switch the check off."""
        least = _rounded_up(loss)
        if self._higher and 0 < before <= 1 and least >= max(before, _LARGE_TOLERANCE):
            return None
        if (self._is_relative or self._is_perplexity) and before:
            return rounded_up_percent(loss / abs(before))
        return f"{least:g}"

    def advice(self, passing: str) -> str:
        has_own = self._is_relative or self._is_agreement_db or self.tolerances.names(self.metric)
        if has_own or passing.endswith("%") or float(passing) >= 1:
            return self.tolerances.marker_advice(self.metric, passing)
        return flag_advice(f"{self.tolerances.flag_prefix}accuracy-tolerance", passing)


def _rounded_up(loss: float) -> float:
    step: float = 10.0 ** (math.floor(math.log10(loss)) - 2)
    return math.ceil(loss / step - _ROUNDING) * step


def _flips(candidate: PackedValues, saved: PackedValues, ids: Sequence[str]) -> str:
    from pytest_infer.measure.scores.per_sample import SampleValues

    sides = (SampleValues.unpacked(each, len(ids)).table[:, 0].astype(bool) for each in (saved, candidate))
    states = list(zip(ids, *sides, strict=True))
    lost = [name for name, before, now in states if before and not now]
    gained = sum(now and not before for _, before, now in states)
    return (
        f"{len(lost)} of {len(ids)} samples went from right to wrong, and {gained} the other way. "
        f"Now wrong: {listed(lost, _NAMED_SAMPLES)}."
    )
