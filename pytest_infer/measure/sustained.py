"""Follows a long benchmark's speed over time, since a device that gets hot may slow down and stay so."""

from __future__ import annotations

import numpy as np

from pytest_infer.measure.timing import Latencies

LEAST_S = 10
_POINTS = 40
_FALL = 0.1


def sustained_qps(latencies_ns: Latencies, qps: float) -> float:
    """The rate of the last third of the time. The calls are in order, and `qps` is the rate of them all."""
    return float(_rates(latencies_ns, qps, 3)[-1])


def gain_without_waits(latencies_ns: Latencies, net_ns: Latencies) -> float:
    """How much faster the last third would have been alone. `net_ns` has only the last calls' own times."""
    late = int((np.cumsum(latencies_ns) > 2 * latencies_ns.sum() / 3).sum())
    count = min(late, len(net_ns))
    return float(latencies_ns[-count:].sum() / max(1, net_ns[-count:].sum()))


def has_fallen(latencies_ns: Latencies, qps: float) -> bool:
    """True if each part of the last third was clearly slower than the start, which a hiccup is not."""
    rates = _rates(latencies_ns, qps, 9)
    return bool(rates[-3:].max() < (1 - _FALL) * max(rates[0], rates[:3].mean()))


def over_time(latencies_ns: Latencies, qps: float, seconds: float) -> list[list[float]]:
    """The second at which each part ended, and its rate."""
    rates = _rates(latencies_ns, qps, max(1, min(_POINTS, len(latencies_ns) // 4)))
    return [[round(seconds * at / len(rates), 3), float(f"{rate:.5g}")] for at, rate in enumerate(rates, 1)]


def _rates(latencies_ns: Latencies, qps: float, parts: int) -> np.ndarray:
    """The rate in each of some equal parts of the time. A call across two counts in both by its share."""
    ends_ns = np.concatenate([[0], np.cumsum(latencies_ns)])
    calls = np.interp(np.linspace(0, ends_ns[-1], parts + 1), ends_ns, np.arange(len(ends_ns)))
    return np.asarray(qps * parts * np.diff(calls) / len(latencies_ns))
