"""Which layers account for a change in speed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_infer.errors import InputError, suggest
from pytest_infer.results.layers import Layer, by_type, merged
from pytest_infer.wording import figure

_NAMED = 5
# Less than this share of its own time, or of the largest change, is taken for noise.
_NOTABLE_SHARE = 0.1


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
