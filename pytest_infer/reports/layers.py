"""The slowest layers of a profile, and how their values are written."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.results.layers import Layer
from pytest_infer.results.schema import Result
from pytest_infer.wording import counted, figure

HEADERS = ("ms", "share", "MACs", "GMAC/s")


def summary(result: Result, shown: int) -> str:
    count = counted(len(result.layers), "layer")
    which = f"the slowest {shown} of {count}" if shown < len(result.layers) else count
    whose = " on this CPU, not on the device" if result.source == "emulated" else ""
    total = total_ms(result)
    return f"{which}, {_ms(total, total)} ms in all{whose}"


def total_ms(result: Result) -> float:
    return sum(layer.ms for layer in result.layers)


def slowest(layers: Sequence[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: -layer.ms)


def share(layer: Layer, whole_ms: float) -> float:
    return layer.ms / whole_ms if whole_ms > 0 else 0


def cells_of(layer: Layer, whole_ms: float) -> list[str]:
    """The text of a layer's value under each of `HEADERS`."""
    rate = figure(layer.gmac_per_s) if layer.gmac_per_s else ""
    return [_ms(layer.ms, whole_ms), f"{share(layer, whole_ms):.1%}", _scaled(layer.macs or 0), rate]


def _ms(ms: float, whole_ms: float) -> str:
    """The total decides the number of decimals, so that a column's values line up."""
    return f"{ms:.{3 if whole_ms >= 1 else 4}f}" if abs(ms) < 1e6 else figure(ms)


def _scaled(count: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:.0f}" if count else ""
