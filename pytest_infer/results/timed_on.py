"""The text that says what a benchmark was timed on, such as "4x3x224x224, scenario server, 2 streams".

Baselines store this text and compare it, so its form is fixed.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from pytest_infer.results.measurement import BatchShapes


def distinct(batches: Sequence[BatchShapes]) -> Sequence[BatchShapes]:
    """Each batch's shapes, or one batch's if all are alike."""
    return batches[:1] if all(each == batches[0] for each in batches) else batches


def describe(batches: Sequence[BatchShapes], load: str = "") -> str:
    """The text for a benchmark. `load` comes from `describe_load`."""
    texts = (",".join("x".join(map(str, shape)) for shape in shapes) for shapes in distinct(batches))
    return " ".join(texts) + (f", {load}" if load else "")


def describe_load(streams: int, scenario: str | None, queries_per_s: float | None) -> str:
    parts = [f"scenario {scenario}"] if scenario else []
    parts += [f"{queries_per_s:g} queries a second"] if queries_per_s else []
    parts += [f"{streams} streams"] if streams > 1 else []
    return ", ".join(parts)


def describe_prompts(prompts: Sequence[str], max_tokens: int, streams: int) -> str:
    """The text for a generation. A digest tells other prompts apart, and keeps their words out of results."""
    digest = hashlib.sha256(json.dumps(list(prompts)).encode()).hexdigest()[:8]
    parts = [f"{len(prompts)} prompts {digest}", f"{max_tokens} tokens", describe_load(streams, None, None)]
    return ", ".join(filter(None, parts))
