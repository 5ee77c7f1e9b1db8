"""How much one score may get worse, by its kind and by the user's tolerances."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_infer.results.metrics import built_in, split_label
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.tolerances import Tolerances, rounded_up_percent
from pytest_infer.wording import figure

ROUNDING = 1e-9
_DEFAULT_TOLERANCE = 0.001
# A recorded timing is a single value from a noisy machine. A size hardly varies.
_TIMING_TOLERANCE, _SIZE_TOLERANCE = 0.5, 0.25
# A smaller tolerance can exceed a score that is near 0 without being a mistake.
_LARGE_TOLERANCE = 0.5
_LARGE_CHANGE = 0.05
_FINEST_SHARE, _FINEST_ERROR = 1e-4, 1e-6
_MAX_DB, _TINY = 200, 1e-300


@dataclass(frozen=True)
class Rule:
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
        plain = split_label(self.metric)[1]
        holder = self.result.measurements.holder_of(self.metric)
        is_agreement = holder is not None and (holder.operation == "agreement" or "cosine" in holder.metrics)
        return plain == "sqnr_db" and is_agreement

    @property
    def _is_perplexity(self) -> bool:
        return split_label(self.metric)[1] == "perplexity"

    @property
    def has_tolerance(self) -> bool:
        """True if a marker, a flag or a commit gives it one."""
        return self.metric in self.tolerances.by_metric or self.tolerances.accuracy is not None

    def has_exact_tolerance(self, *, by_name: bool = False) -> bool:
        """True if the user set its bound, which chance then does not excuse. A commit sets none."""
        named = self.metric in self.tolerances.by_metric
        return (named if by_name else self.has_tolerance) and self.metric not in self.tolerances.accepted

    def _is_fraction(self, before: float, value: float) -> bool:
        if info := built_in(self.metric):
            is_rate = split_label(self.metric)[1] in ("wer", "cer")
            return is_rate or (info.unit == "share" and max(before, value) <= 1)
        return min(before, value) >= 0 and max(before, value) <= 1

    def large_change(self, before: float, value: float) -> float:
        """Five points of a fraction, or 5% of any other score."""
        return _LARGE_CHANGE * (1 if self._is_fraction(before, value) else abs(before))

    def margin_of_a_group(self, before: float, value: float) -> float:
        """What a class or a slice may lose. A user's error may be no fraction, so it may only double."""
        margin = self.large_change(before, value)
        return (
            margin if self._higher or built_in(self.metric) else min(margin, max(before, _DEFAULT_TOLERANCE))
        )

    def interval(self, before: float, value: float, half: float) -> tuple[float, float]:
        """The ends of an interval around the change, as far as a fraction can go."""
        low, high = value - half, value + half
        if self._is_fraction(before, value):
            low, high = max(low, min(0, value)), min(high, 1) if self._higher else high
        return low - before, high - before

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
        if (
            self.tolerances.accuracy is None
            and self.samples
            and split_label(self.metric)[1] in ("mae", "rmse")
        ):
            # These are in the labels' units, in which 0.001 may be all of the error or none of it.
            return max(min(tolerance, _LARGE_CHANGE * before), _FINEST_SHARE * before, _FINEST_ERROR)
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
        least = self.rounded_up(loss)
        if self._higher and 0 < before <= 1 and least >= max(before, _LARGE_TOLERANCE):
            return None
        if (self._is_relative or self._is_perplexity) and before:
            return rounded_up_percent(loss / abs(before))
        return f"{least:g}"

    @staticmethod
    def rounded_up(loss: float) -> float:
        step: float = 10.0 ** (math.floor(math.log10(loss)) - 2)
        return math.ceil(loss / step - ROUNDING) * step
