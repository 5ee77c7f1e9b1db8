"""Judges the energy of a sample against the baseline's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace

from pytest_infer.results.schema import Check
from pytest_infer.verdicts.tolerances import Tolerances, with_noise
from pytest_infer.wording import figure, percent

ENERGY = "energy_mj"
ROUNDS = 4
"""A regression must show in this many turns of each side."""
# A stored value also has the heat and the idle draw of another day in it.
# The room that "+noise" leaves above an accepted change.
_NOISE = 0.15
_PAIRED_SHARE, _STORED_SHARE = 0.1, 0.3


def check(
    name: str, ours: Sequence[float], theirs: Sequence[float], tolerances: Tolerances, *, is_paired: bool
) -> Check:
    """Each side's energy in each turn so far. Until `ROUNDS`, a growth is `inconclusive`."""
    value, baseline = statistics.median(ours), statistics.median(theirs)

    def allowed_by(side: Tolerances) -> float:
        own = side.share_for(name, baseline, _NOISE)
        return (max(_PAIRED_SHARE, side.paired) if is_paired else _STORED_SHARE) if own is None else own

    allowed, change = tolerances.least(allowed_by), value / baseline - 1
    found = Check(
        metric=name,
        kind="paired" if is_paired else "stored",
        verdict="improved" if change < -allowed else "ok",
        value=value,
        baseline=baseline,
        change=change,
        tolerance=allowed,
        pairs=len(ours) if is_paired else None,
    )
    if change <= allowed:
        return found
    values = f"{figure(baseline)} to {figure(value)} mJ a sample ({percent(change)})"
    # Another program only adds to a whole board's draw, so the candidate's best turn must be worse too.
    if len(ours) < ROUNDS or min(ours) <= (1 + allowed) * baseline or min(ours) <= max(theirs):
        return replace(
            found, verdict="inconclusive", message=f"{name} is not settled: {values}, but not in every turn"
        )
    message = f"{name} regressed: {values}, in each of {len(ours)} turns, and {percent(allowed)} is allowed."
    return replace(found, verdict="regressed", message=message, passing=with_noise(change))


def unread(name: str) -> Check:
    message = f"{name} is not settled: the sensor gave too few readings in one of the turns"
    return Check(metric=name, kind="paired", verdict="inconclusive", message=message)
