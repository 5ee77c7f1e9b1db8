"""The text that says what a benchmark was timed on, such as "4x3x224x224, scenario server, 2 streams".

Baselines store this text and compare it, so its form is fixed. Only this module writes or reads it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

BatchShapes = Sequence[Sequence[int]]
"""The shape of each input of one batch."""


def describe(batches: Sequence[BatchShapes], load: str = "") -> str:
    """`load` comes from `describe_load`."""
    texts = [",".join("x".join(map(str, shape)) for shape in shapes) for shapes in batches]
    return (texts[0] if len(set(texts)) == 1 else " ".join(texts)) + (f", {load}" if load else "")


def describe_load(streams: int, scenario: str | None, queries_per_s: float | None) -> str:
    parts = [f"scenario {scenario}"] if scenario else []
    parts += [f"{queries_per_s:g} queries a second"] if queries_per_s else []
    return ", ".join(parts + [f"{streams} streams"] * (streams > 1))


def scenario_of(text: str) -> str | None:
    match = re.search(r", scenario ([a-z-]+)", text)
    return match[1] if match else None
