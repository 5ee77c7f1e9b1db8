"""Which layers account for a change in speed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_infer.errors import InputError, suggest
from pytest_infer.results.layers import Layer, by_type, merged
from pytest_infer.wording import figure

_NAMED = 5
# Less than this share of its own time, or of the largest change, is taken for noise.
_NOTABLE_SHARE = 0.1
# The layers that did not change show the profile's noise, if there are this many that are not tiny.
_LAYERS_FOR_NOISE, _TINY_SHARE = 6, 0.003
# This many median distances from the usual ratio are about four standard deviations.
_DISTANCES = 6
# Each layer that is named grew by this share of the largest growth, and all of them by that of the whole.
_BESIDE_THE_LARGEST, _FAIR_SHARE = 0.35, 0.4


@dataclass(frozen=True, kw_only=True)
class LayerChange:
    """One layer, or one type of layer, in two profiles. Its time is 0 in one that lacks it."""

    name: str
    type: str
    kind: Literal["slower", "faster", "added", "removed", "moved"]
    ms: float
    old_ms: float
    device: str | None
    old_device: str | None

    @property
    def change_ms(self) -> float:
        return self.ms - self.old_ms

    def __str__(self) -> str:
        title = self.name if self.type in self.name.strip("()").split() else f"{self.name} ({self.type})"
        kind = f"moved from {self.old_device} to {self.device}" if self.kind == "moved" else self.kind
        times = {"added": figure(self.ms), "removed": figure(self.old_ms)}
        return f"{title} {kind}: {times.get(self.kind, f'{figure(self.old_ms)} to {figure(self.ms)}')} ms"


class Culprits(NamedTuple):
    """The layers behind a slowdown, and the batch size at which they were profiled."""

    layers: Sequence[LayerChange]
    batch: int
    case_batch: int
    """That of the case that they were found in."""
    has_profile: bool


def changes(new: Sequence[Layer], old: Sequence[Layer], by: str = "name") -> list[LayerChange]:
    """Largest slowdown first."""
    if by not in ("name", "type"):
        raise InputError(f"by= cannot be {by!r}. {suggest(str(by), ['name', 'type'])}")
    grouped = merged if by == "name" else by_type
    now, before = ({layer.name: layer for layer in grouped(side)} for side in (new, old))
    found = [_change(now.get(name), before.get(name)) for name in {**now, **before}]
    return sorted(found, key=lambda change: -change.change_ms)


def _change(new: Layer | None, old: Layer | None) -> LayerChange:
    either = new or old
    assert either is not None
    kind: Literal["slower", "faster", "added", "removed", "moved"]
    if new is None or old is None:
        kind = "added" if new else "removed"
    elif new.device and old.device and new.device != old.device:
        kind = "moved"
    else:
        kind = "slower" if new.ms > old.ms else "faster"
    return LayerChange(
        name=either.name,
        type=either.type,
        kind=kind,
        ms=new.ms if new else 0.0,
        old_ms=old.ms if old else 0.0,
        device=new.device if new else None,
        old_device=old.device if old else None,
    )


def describe(found: Sequence[LayerChange]) -> list[str]:
    """A line for each of the few layers that grew most."""
    largest_ms = max((change.change_ms for change in found), default=0)
    return [
        str(change)
        for change in found
        if change.change_ms > _NOTABLE_SHARE * max(largest_ms, change.old_ms) or change.kind == "moved"
    ][:_NAMED]


def behind(found: Sequence[LayerChange], slowdown: float) -> list[LayerChange]:
    """The layers that explain a slowdown, which pairs measured as this share of the baseline's time.

    It is empty if none stands out from the profile's noise, or if those that do explain too little.
    """
    total_ms = sum(each.old_ms for each in found)
    logs = [
        math.log(each.ms / each.old_ms) for each in found if each.ms and each.old_ms > _TINY_SHARE * total_ms
    ]
    # One profile may have had a busier machine than the other, which slows all its layers alike.
    usual = statistics.median(logs) if len(logs) >= _LAYERS_FOR_NOISE else 0.0
    noise = _DISTANCES * statistics.median(abs(each - usual) for each in logs) if usual else 0.0
    scale = math.exp(usual)
    if len(logs) < _LAYERS_FOR_NOISE and slowdown and total_ms:
        # Among few layers, only the pairs can show that.
        scale = max(1, sum(each.ms for each in found) / total_ms / (1 + slowdown))
    growths_ms = {each.name: each.ms / scale - each.old_ms for each in found}
    # A layer that only has another name, or is fused otherwise, is both removed and added.
    removed_ms = sum(each.old_ms for each in found if each.kind == "removed")
    added_ms = sum(growths_ms[each.name] for each in found if each.kind == "added")
    for each in (each for each in found if each.kind == "added" and added_ms):
        growths_ms[each.name] *= max(0, 1 - removed_ms / added_ms)
    whole_ms = slowdown * total_ms
    standing_out = [
        each
        for each in sorted(found, key=lambda each: -growths_ms[each.name])
        if growths_ms[each.name] > max(_NOTABLE_SHARE, math.expm1(noise)) * each.old_ms
    ]
    least_ms = _BESIDE_THE_LARGEST * max((growths_ms[each.name] for each in standing_out), default=0)
    named = [each for each in standing_out if growths_ms[each.name] > least_ms][:_NAMED]
    if sum(growths_ms[each.name] for each in named) < _FAIR_SHARE * whole_ms:
        named = []
    return [*named, *(each for each in found if each.kind == "moved" and each not in named)][:_NAMED]
