"""The layers of a profile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_infer.wording import listed

_NAMED_LAYERS = 8


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer of a profile."""

    name: str
    type: str
    ms: float
    """Its time in one call."""
    macs: int | None = None
    """Its multiply-accumulates in one call."""
    device: str | None = None
    shapes: str | None = None
    """Such as "1x3x224x224 -> 1x64x112x112"."""

    @property
    def gmac_per_s(self) -> float | None:
        return self.macs / self.ms / 1e6 if self.macs and self.ms else None


def merged(layers: Iterable[Layer]) -> list[Layer]:
    """Layers of one name as one."""
    by_name: dict[str, Layer] = {}
    for layer in layers:
        if (first := by_name.get(layer.name)) is not None:
            devices = {name for each in (first, layer) for name in (each.device or "").split("+") if name}
            layer = replace(
                first,
                ms=first.ms + layer.ms,
                macs=(first.macs or 0) + (layer.macs or 0) or None,
                device="+".join(sorted(devices)) or None,
            )
        by_name[layer.name] = layer
    return list(by_name.values())


def by_type(layers: Iterable[Layer]) -> list[Layer]:
    return merged(replace(layer, name=layer.type or "(unknown)", shapes=None) for layer in layers)


def shapes_text(inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> str | None:
    sides = [", ".join("x".join(map(str, shape)) for shape in side) for side in (inputs, outputs)]
    return " -> ".join(sides) if any(sides) else None


def listed_fallbacks(fallbacks: Mapping[str, str]) -> str:
    return listed([f"{layer} ({reason})" for layer, reason in fallbacks.items()], _NAMED_LAYERS)
