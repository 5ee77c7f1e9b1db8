"""Looks for stalls in the candidate's own calls, so that one without any need not pay for a paired tail."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pytest_infer.results.measurement import Timings

TAIL_METRICS = ("p99_ms", "mean_ms")
# The machine's speed wanders, so each call is compared with its neighbours on the same batch.
_NEIGHBOURS, _MAX_PARTS = 50, 100
_CALLS_OF_A_BATCH = 5
_STALL_FACTOR = 2
_NOTABLE_FACTOR = 1.25
_QUIET_CPU_WAIT = 0.005
_PROBE_CALLS, _PROBE_MS = 300, 1000


@dataclass(frozen=True)
class Tail:
    """One metric of the candidate's tail, from calls that it made alone."""

    factor: float = 1.0
    """The metric, as a multiple of the typical call."""
    spacing: int = 1
    """The calls from one of the slow calls behind it to the next."""
    calls: int = 0


def tails_of(
    measured: Timings, sizes: Sequence[int], time_net: Callable[[int], Sequence[int]]
) -> dict[str, Tail]:
    """`p99_ms` and `mean_ms` of a benchmark. `sizes` has the size of each batch that it went through.

    If other processes may have caused its slow calls, a short probe that leaves their time out decides.
    """
    if measured.raw.net_latencies_ns:
        return _tails(measured.raw.net_latencies_ns, sizes)
    if (latencies_ns := measured.raw.series_ns.get("")) is not None:
        tails = _tails(latencies_ns, sizes)
        smooth = all(tail.factor < _NOTABLE_FACTOR for tail in tails.values())
        if smooth or measured.metrics.get("cpu_wait", 0) < _QUIET_CPU_WAIT:
            return tails
    call_ms = measured.metrics.get("min_ms") or time_net(1)[0] / 1e6
    return _tails(time_net(min(_PROBE_CALLS, math.ceil(_PROBE_MS / max(call_ms, 1e-3)))), [0])


def _tails(latencies_ns: Sequence[int] | NDArray[np.int64], sizes: Sequence[int]) -> dict[str, Tail]:
    latencies, batches = np.maximum(latencies_ns, 1), len(sizes)
    if len(latencies) >= _CALLS_OF_A_BATCH * batches:
        factors = np.concatenate([_factors(latencies[batch::batches]) for batch in range(batches)])
    elif len(set(sizes)) == 1:
        factors = _factors(latencies)
    else:
        # A batch has had too few calls to show its own typical one, so those of its size stand in.
        by_size = latencies[np.argsort(np.resize(sizes, len(latencies)), kind="stable")]
        padded = np.pad(by_size, _CALLS_OF_A_BATCH // 2, mode="edge")
        factors = by_size / np.median(sliding_window_view(padded, _CALLS_OF_A_BATCH), axis=1)
    calls, p99 = len(factors), float(np.percentile(factors, 99, method="inverted_cdf"))
    slow_calls = {"p99_ms": factors >= (1 + p99) / 2, "mean_ms": factors >= min(_STALL_FACTOR, factors.max())}
    return {
        metric: Tail(factor, calls // max(1, int(slow_calls[metric].sum())), calls)
        for metric, factor in (("p99_ms", p99), ("mean_ms", float(factors.mean())))
    }


def _factors(latencies_ns: NDArray[np.int64]) -> NDArray[np.float64]:
    """Each call over the typical one around it."""
    if not len(latencies_ns):
        return np.empty(0)
    parts = np.array_split(latencies_ns, min(_MAX_PARTS, math.ceil(len(latencies_ns) / _NEIGHBOURS)))
    return np.concatenate([part / np.percentile(part, 50, method="lower") for part in parts])
