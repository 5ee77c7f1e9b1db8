"""Finds the part of an output that is lost, where far larger values would hide that in any sum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure.similarity import similarity
from pytest_infer.wording import figure, listed

# Values this many times smaller than the largest carry a thousandth of its weight in a cosine.
_SMALLER = 32
# Fewer values than this share may be dead channels, whose rounding matters to nobody.
_MIN_SHARE = 0.1
# Rounding always costs small values more than large ones. Below this they are lost, and not just coarse.
_LOST_DB = 10
# Values this far below the largest, and below _NOISE itself, are float32's own rounding.
_NOISE_SHARE, _NOISE = 1e-6, 1e-3
_OCTAVES, _LOWEST_OCTAVE = 256, -126
_GAP_OCTAVES, _MAX_SHARE_IN_GAP = 3, 0.01
_NAMED = 4


@dataclass(frozen=True)
class LostPart:
    metrics: dict[str, float]
    """Its own `cosine` and `sqnr_db`."""
    description: str


class _Groups:
    """Running sums for each group of an output's values: a channel, or an octave of magnitude."""

    def __init__(self, count: int) -> None:
        self.sums = np.zeros((4, count))
        """The arguments of `similarity`."""
        self.peaks = np.zeros(count)
        self.sizes = np.zeros(count)


class SmallValues:
    """Takes one output batch by batch. It groups the values by channel along each axis, and by magnitude."""

    def __init__(self) -> None:
        self._by_axis: dict[int, _Groups] | None = None
        self._by_octave = _Groups(_OCTAVES)
        self._are_probabilities = True

    def add(self, terms: NDArray[Any], reference: NDArray[Any]) -> None:
        """`terms` has the four arguments of `similarity` for each value, along a further first axis."""
        magnitudes = np.abs(reference)
        self._are_probabilities &= bool(reference.min() >= 0 and reference.max() <= 1)
        if self._by_axis is None:
            self._by_axis = {
                axis: _Groups(size) for axis, size in enumerate(reference.shape) if axis and size > 1
            }
        for axis, groups in list(self._by_axis.items()):
            if reference.shape[axis : axis + 1] != groups.peaks.shape:
                del self._by_axis[axis]
                continue
            others = tuple(each for each in range(reference.ndim) if each != axis)
            groups.sums += terms.sum(axis=tuple(each + 1 for each in others))
            groups.peaks = np.maximum(groups.peaks, magnitudes.max(axis=others))
            groups.sizes += reference.size / len(groups.sizes)
        flat = magnitudes.ravel()
        octaves = np.where(flat > 0, np.frexp(flat)[1] - _LOWEST_OCTAVE, 0).clip(0, _OCTAVES - 1)
        for row, term in zip(self._by_octave.sums, terms, strict=True):
            row += np.bincount(octaves, term.ravel(), _OCTAVES)
        self._by_octave.sizes += np.bincount(octaves, minlength=_OCTAVES)

    def lost(self) -> LostPart | None:
        """The part that agrees least, if one is lost."""
        # Probabilities share one unit, so a small one may round to 0.
        parts = () if self._are_probabilities else (*self._channels(), *self._magnitudes())
        worst = min(parts, key=lambda part: part.metrics["sqnr_db"], default=None)
        return worst if worst and worst.metrics["sqnr_db"] < _LOST_DB else None

    def _channels(self) -> Iterator[LostPart]:
        for axis, groups in (self._by_axis or {}).items():
            top = peak = groups.peaks.max()
            while (small := (groups.peaks < peak / _SMALLER) & (groups.peaks > 0)).mean() >= _MIN_SHARE:
                if (peak := groups.peaks[small].max()) < min(_NOISE, _NOISE_SHARE * top):
                    break
                positions = listed([str(at) for at in np.flatnonzero(small)], _NAMED)
                yield LostPart(
                    similarity(*groups.sums[:, small].sum(axis=1)),
                    f"positions {positions} of axis {axis}, which reach {figure(peak)} beside {figure(top)}",
                )

    def _magnitudes(self) -> Iterator[LostPart]:
        """Cuts where few values lie, since the small end of any one distribution drowns in its rounding."""
        sizes = self._by_octave.sizes
        nonzero = sizes[1:].sum()
        used = np.flatnonzero(sizes[1:]) + 1
        for last in used:
            bound, top = (2.0 ** (int(octave) + _LOWEST_OCTAVE) for octave in (last, used[-1]))
            below, in_gap = sizes[1 : last + 1].sum(), sizes[last + 1 : last + 1 + _GAP_OCTAVES].sum()
            is_apart = bound <= top / _SMALLER and in_gap <= _MAX_SHARE_IN_GAP * below
            if is_apart and below >= _MIN_SHARE * nonzero and bound >= min(_NOISE, _NOISE_SHARE * top):
                sums = self._by_octave.sums[:, : last + 1].sum(axis=1)
                yield LostPart(similarity(*sums), f"the values below {bound:g}, beside some near {top / 2:g}")
