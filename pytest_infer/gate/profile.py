"""What `infer.profile()` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_infer.errors import suggest
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer, by_type, merged
from pytest_infer.wording import figure


@dataclass(frozen=True, kw_only=True)
class ProfiledLayer(Layer):
    share: float
    """Of the whole profile's time."""


class Profile:
    """A model's layers, slowest first. Iterate over it, or index it by a layer's name or rank."""

    def __init__(self, found: Sequence[Layer]) -> None:
        self._found = list(found)
        self.ms = sum(layer.ms for layer in found)
        self.macs = sum(layer.macs or 0 for layer in found)
        self._rows = [
            ProfiledLayer(**vars(layer), share=layer.ms / self.ms if self.ms else 0.0)
            for layer in sorted(merged(found), key=lambda layer: -layer.ms)
        ]

    def by_type(self) -> Profile:
        """One row for each type of operator, under the type's name."""
        return Profile(by_type(self._found))

    def changes(self, old: Profile, by: Literal["name", "type"] = "name") -> list[layer_changes.LayerChange]:
        """How each layer, or each type, differs from `old`. The largest slowdown comes first."""
        return layer_changes.changes(self._found, old._found, by)

    def __iter__(self) -> Iterator[ProfiledLayer]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: object) -> bool:
        return any(row.name == name for row in self._rows)

    def __getitem__(self, key: int | str) -> ProfiledLayer:
        __tracebackhide__ = True
        if not isinstance(key, str):
            return self._rows[key]
        for row in self._rows:
            if row.name == key:
                return row
        raise KeyError(f"The profile has no {key!r}. {suggest(key, (row.name for row in self._rows))}")

    def __repr__(self) -> str:
        slowest = ", ".join(f"{row.name} {row.share:.0%}" for row in self._rows[:3])
        return f"Profile({len(self)} rows, {figure(self.ms)} ms: {slowest})"
