"""The text that says what a benchmark was timed on, such as "4x3x224x224, scenario server, 2 streams".

Baselines store this text and compare it, so its form is fixed. Only this module writes or reads it.
"""

from __future__ import annotations

import hashlib
import json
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


def describe_prompts(prompts: Sequence[str], max_tokens: int, streams: int) -> str:
    """The digest tells other prompts apart, and keeps their text out of results."""
    digest = hashlib.sha256(json.dumps(list(prompts)).encode()).hexdigest()[:8]
    parts = [f"{len(prompts)} prompts {digest}", f"{max_tokens} tokens", describe_load(streams, None, None)]
    return ", ".join(filter(None, parts))


def scenario_of(text: str) -> str | None:
    match = re.search(r", scenario ([a-z-]+)", text)
    return match[1] if match else None


def shapes_of(text: str) -> list[list[tuple[int, ...]]] | None:
    """Each batch's shapes, or one batch's if all are alike. None for a log's text, which has no shapes."""
    shapes = text.partition(", ")[0]
    if not re.fullmatch(r"[0-9x, ]*", shapes) or re.search(r"(?<![0-9])x|x(?![0-9])", shapes):
        return None
    return [
        [tuple(map(int, shape.split("x"))) if shape else () for shape in batch.split(",")]
        for batch in shapes.split(" ")
    ]
