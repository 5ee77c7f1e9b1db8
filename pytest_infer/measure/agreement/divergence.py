"""Follows the error of a model's results, layer by layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays
from pytest_infer.measure.similarity import MAX_SQNR_DB, sqnr_db

if TYPE_CHECKING:
    from pytest_infer.models.onnx.taps import Tap

# Errors this far below the worst one do not matter, however much they grow.
_RELEVANT_DB = 20


@dataclass(frozen=True)
class Step:
    """One layer that both models have."""

    layer: str
    type: str
    sqnr_db: float
    loss_db: float
    """How much of the signal to noise of its inputs it loses."""


def steps(
    taps: Sequence[Tap], outputs: Arrays, other_taps: Sequence[Tap], other_outputs: Arrays
) -> list[Step]:
    """The layers that both models have, in the order of computing."""
    by_tensor = {tap.tensor: tap for tap in other_taps}
    by_layer = {tap.layer: tap for tap in other_taps}
    levels_db: dict[str, float] = {}
    compared = []
    for tap in taps:
        before_db = min((levels_db[source] for source in tap.sources), default=MAX_SQNR_DB)
        levels_db[tap.tensor] = before_db
        twin = by_tensor.get(tap.tensor) or by_layer.get(tap.layer)
        ours, theirs = outputs.get(tap.output or ""), other_outputs.get((twin and twin.output) or "")
        if twin and ours is not None and theirs is not None and ours.shape == theirs.shape:
            levels_db[tap.tensor] = _sqnr_db(ours, theirs)
            # A quantiser may have made several layers of one.
            compared.append((tap if tap.layer in by_layer else twin, levels_db[tap.tensor], before_db))
    ceiling_db = min((now_db for _, now_db, _ in compared), default=0) + _RELEVANT_DB
    return [
        Step(tap.layer, tap.type, now_db, min(before_db, ceiling_db) - min(now_db, ceiling_db))
        for tap, now_db, before_db in compared
    ]


def first_to_diverge(found: Sequence[Step]) -> Step | None:
    """Rounding loses a little at every layer, so it is the first to lose nearly as much as the worst."""
    worst_db = max((step.loss_db for step in found), default=0)
    return next((step for step in found if step.loss_db >= worst_db * 2 / 3 > 0), None)


def not_finite(taps: Sequence[Tap], outputs: Arrays) -> list[Tap]:
    """Attention masks hold minus infinity on purpose, so that counts only if there is nothing else."""
    shown = [(tap, outputs[tap.output]) for tap in taps if tap.output in outputs and tap.output]
    spoilt = [(tap, values) for tap, values in shown if not np.isfinite(values).all()]
    return [tap for tap, values in spoilt if not (values < np.inf).all()] or [tap for tap, _ in spoilt]


def _sqnr_db(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    usable = np.isfinite(theirs)
    reference = theirs[usable].astype(np.float64)
    signal, noise = np.square(reference).sum(), np.square(ours[usable] - reference).sum()
    # A reference of all zeros, or a layer that overflowed, has no meaningful ratio.
    return 0.0 if noise and not (signal and np.isfinite(noise)) else sqnr_db(signal, noise)
