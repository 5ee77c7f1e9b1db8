"""The cosine and the signal-to-noise ratio of two sets of values, from their running sums."""

from __future__ import annotations

import math

# Equal outputs have an infinite ratio, which JSON cannot hold.
MAX_SQNR_DB = 200.0


def sqnr_db(signal_energy: float, noise_energy: float) -> float:
    """The signal-to-noise ratio of two sums of squares."""
    ratio = signal_energy / noise_energy if noise_energy else math.inf
    return max(-MAX_SQNR_DB, min(MAX_SQNR_DB, 10 * math.log10(ratio) if ratio else -math.inf))


def similarity(dot: float, energy: float, reference_energy: float, error_energy: float) -> dict[str, float]:
    norms = math.sqrt(energy) * math.sqrt(reference_energy)
    cosine = 1.0 if not error_energy else max(-1.0, min(1.0, dot / norms)) if norms else 0.0
    return {"cosine": float(cosine), "sqnr_db": sqnr_db(reference_energy, error_energy)}
