"""How much worse than the baseline a case may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.results.metrics import built_in, direction_of, split_label
from pytest_infer.results.schema import Check
from pytest_infer.settings import Settings, Tolerance
from pytest_infer.wording import percent

PLUS_NOISE = "+noise"
"""Follows an accepted change of a timing, which the next run will not measure quite the same."""
_NOISE_POWER = 0.25


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The tolerances of one case. None means the check's own default."""

    paired: float = Settings.tolerance
    tail: float = Settings.tail_tolerance
    stored: float | None = None
    accuracy: float | None = None
    by_metric: Mapping[str, Tolerance] = field(default_factory=dict)
    """From the marker's `tolerances=`. These beat the others."""
    accepted: Collection[str] = ()
    """The metrics of `by_metric` whose tolerance a commit gave."""
    other: Tolerances | None = None
    """Those of the revision that the case is compared with. The stricter of the two applies."""
    drift: Tolerances | None = None
    """What earlier changes may have lost since a saved baseline. An accepted drop comes on top of that."""

    @classmethod
    def of(cls, settings: Settings) -> Tolerances:
        return cls(
            paired=settings.tolerance,
            tail=settings.tail_tolerance,
            stored=settings.stored_tolerance,
            accuracy=settings.accuracy_tolerance,
            by_metric=settings.tolerances,
        )

    def to_json(self) -> dict[str, Any]:
        by_metric = {metric: vars(tolerance) for metric, tolerance in self.by_metric.items()}
        return {name: getattr(self, name) for name in ("paired", "tail", "stored", "accuracy")} | {
            "by_metric": by_metric
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Tolerances:
        by_metric = {metric: Tolerance(**fields) for metric, fields in data["by_metric"].items()}
        return cls(**{**data, "by_metric": by_metric})

    def accepting(self, accepted: Mapping[str, Tolerance]) -> Tolerances:
        """These with a commit's tolerances, which beat those of both sides."""
        other = self.other and self.other.accepting(accepted)
        return replace(self, by_metric={**self.by_metric, **accepted}, accepted=tuple(accepted), other=other)

    @property
    def sides(self) -> list[Tolerances]:
        return [self, self.other] if self.other else [self]

    def least(self, allowed: Callable[[Tolerances], float]) -> float:
        """What the stricter side allows."""
        return allowed(self.strictest(allowed))

    def strictest(self, allowed: Callable[[Tolerances], float]) -> Tolerances:
        """The side that allows less. It keeps the other beside it, which its advice depends on."""
        return min(self, replace(self.other, other=self), key=allowed) if self.other else self

    def with_reason(self, check: Check) -> Check:
        """Adds to a regression why a tolerance that the change itself has widened did not count."""
        if check.verdict != "regressed" or self.other is None:
            return check
        ours, theirs = (
            (side.by_metric.get(check.metric), (side.paired, side.tail) if check.pairs else side.accuracy)
            for side in self.sides
        )
        reason = "A change does not set its own bar, so the stricter of the two sides' tolerances applies."
        return check if ours == theirs else explained(check, [reason])

    def share_for(self, metric: str, baseline: float | None, noise: float = 0) -> float | None:
        """A timing's own tolerance as a share of the baseline's value, if it has one.

        `noise` is the room that this check needs above a change that was accepted with "+noise".
        """
        if (own := self.by_metric.get(metric)) is None:
            return None
        if own.relative and own.plus_noise:
            # A large slowdown fails after few pairs, so it was measured less finely.
            return (1 + own.amount) * max(1 + noise, math.pow(1 + own.amount, _NOISE_POWER)) - 1
        if own.relative:
            return own.amount
        return own.amount / baseline if baseline else None


def require_sensible(by_metric: Mapping[str, Tolerance]) -> None:
    """Refuses a tolerance that would switch a check off, or that could mean two things."""
    for metric, tolerance in by_metric.items():
        info, where = built_in(metric), f"infer(tolerances=) cannot give {metric} {tolerance.amount:g}"
        if info is None or tolerance.relative:
            continue
        if split_label(metric)[1] == "qps":
            raise InputError(f'{where}: give the slowdown that is allowed as a percentage, such as "10%".')
        if metric in ("top1", "top5", "cosine", "top1_agreement") and tolerance.amount >= 1:
            raise InputError(f"{where}: it is a fraction, so it could never fail. One point is 0.01.")


def allowed_change(metric: str, tolerance: float) -> float:
    """A timing's tolerance is on time, so a rate may fall by a little less than it."""
    return 1 / (1 + tolerance) - 1 if direction_of(metric) == "higher" else tolerance


def allowance(metric: str, tolerance: float) -> str:
    return (
        f"{percent(allowed_change(metric, tolerance))} is allowed (tolerance {round(tolerance * 100, 1):g}%)"
    )


def with_noise(change: float) -> str:
    """The amount with which a commit accepts this relative change of a timing."""
    # A fall of 100% would allow any slowdown, so one that is near it keeps its decimals.
    return (percent(change) if change > -0.9 else f"{change * 100:.6g}%") + PLUS_NOISE


def rounded_up_percent(share: float) -> str:
    return f"{math.ceil(round(share * 100, 6))}%"


def explained(check: Check, lines: Sequence[str]) -> Check:
    """Adds lines to a regression's message."""
    return replace(check, message="\n  ".join([str(check.message), *lines]))
