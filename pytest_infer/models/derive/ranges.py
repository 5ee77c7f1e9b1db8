"""Finds the range that int8 covers of each tensor, by a percentile or by entropy.

ONNX Runtime has both methods, but it holds every tensor of every sample in memory, and by default its entropy
has too few bins to clip anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.models.calibrators import ENTROPY, MINMAX, percent_of

# A magnitude's bin is the top bits of its float32, so bins are under 1% wide at every scale.
_DROPPED_BITS, _BINS = 16, 1 << 15
_UPPER_EDGES = (np.arange(1, 0x7F80, dtype=np.uint32) << _DROPPED_BITS).view(np.float32)
# These are the sizes in NVIDIA's description of the entropy method.
_ENTROPY_BINS, _LEVELS, _ENTROPY_STEP = 2048, 128, 16


class Histogram:
    """The magnitudes that one tensor has had, with its least and its greatest value."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low = self._high = 0.0

    def add(self, values: NDArray[Any]) -> None:
        values = values[np.isfinite(values)].astype(np.float32, copy=False)
        self._low, self._high = float(values.min(initial=self._low)), float(values.max(initial=self._high))
        self._counts += np.bincount(np.abs(values).view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def range(self, calibrator: str) -> tuple[float, float]:
        peak = max(-self._low, self._high)
        if peak and calibrator == ENTROPY:
            peak = self._least_divergence(peak)
        elif peak and calibrator != MINMAX:
            below = self._counts.cumsum()
            at = int(below.searchsorted(below[-1] * percent_of(calibrator) / 100))
            # A tensor that is nearly always zero would be clipped to nothing.
            peak = float(_UPPER_EDGES[min(at, len(_UPPER_EDGES) - 1)]) if at else peak
        return max(self._low, -peak), min(self._high, peak)

    def _least_divergence(self, peak: float) -> float:
        """The bound at which the clipped and rounded values are distributed most like the real ones."""
        edges = np.linspace(0, peak, _ENTROPY_BINS + 1)
        # Zeros are exact at any scale, so they are left out.
        below = np.cumsum([0, *self._counts[1 : len(_UPPER_EDGES)]])
        counts = np.diff([*np.interp(edges[:-1], _UPPER_EDGES, below), below[-1]])
        divergences = {}
        for kept in range(_ENTROPY_BINS, _LEVELS - 1, -_ENTROPY_STEP):
            real, levels = counts[:kept].copy(), np.arange(kept) * _LEVELS // kept
            real[-1] += counts[kept:].sum()
            used = real > 0
            rounded = (np.bincount(levels, counts[:kept]) / np.maximum(np.bincount(levels, used), 1))[levels]
            p, q = real[used] / real.sum(), np.maximum(rounded[used] / max(rounded[used].sum(), 1), 1e-12)
            if counts[:kept].sum() >= counts.sum() / 2:
                divergences[float(edges[kept])] = float(np.sum(p * np.log(p / q)))
        return min(divergences, key=divergences.__getitem__, default=peak)


def ranges_of(
    session: Any, names: Sequence[str], batches: Iterable[Mapping[str, Any]], calibrator: str
) -> dict[str, tuple[float, float]]:
    """The range of each of these outputs of a session."""
    histograms = {name: Histogram() for name in names}
    for inputs in batches:
        for name, values in zip(names, session.run(names, dict(inputs)), strict=True):
            histograms[name].add(values)
    return {name: each.range(calibrator) for name, each in histograms.items()}


@contextmanager
def used_by_quantiser(calibrator: str) -> Iterator[None]:
    """Has ONNX Runtime's quantiser take its ranges from here, which it has no argument for."""
    tool: Any = import_module("onnxruntime.quantization.quantize")
    plain = tool.create_calibrator

    def create(*arguments: Any, **named: Any) -> _Calibrator:
        # A calibrator of histograms makes every tensor an output.
        named["calibrate_method"] = tool.CalibrationMethod.Percentile
        return _Calibrator(plain(*arguments, **named), calibrator)

    tool.create_calibrator = plain if calibrator == MINMAX else create
    try:
        yield
    finally:
        tool.create_calibrator = plain


class _Calibrator:
    """What the quantiser calls of a calibrator."""

    def __init__(self, prepared: Any, calibrator: str) -> None:
        self._prepared, self._calibrator = prepared, calibrator

    def collect_data(self, reader: Any) -> None:
        session, names = self._prepared.infer_session, sorted(self._prepared.tensors_to_calibrate)
        self._ranges = ranges_of(session, names, iter(reader.get_next, None), self._calibrator)

    def compute_data(self) -> Any:
        from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

        ends = {name: tuple(np.array(end, np.float32) for end in each) for name, each in self._ranges.items()}
        return TensorsData(CalibrationMethod.MinMax, ends)
