"""Judges where layers run, for results whose timings could not show that some have left the device."""

from __future__ import annotations

from collections import Counter

from pytest_infer.backends import registry
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import Check, Result


def newly_fallen(candidate: Result, saved: Result) -> str:
    """The layers to blame, if more of some kind fall back than did. Exporters change names, and not kinds."""
    more = Counter(map(_kind, candidate.fallbacks.values())) - Counter(map(_kind, saved.fallbacks.values()))
    fallen = {name: why for name, why in candidate.fallbacks.items() if _kind(why) in more}
    return (
        listed_fallbacks({name: fallen[name] for name in fallen if name not in saved.fallbacks} or fallen)
        if fallen
        else ""
    )


def _kind(reason: str) -> str:
    """A reason starts with the operator's type, as in "ADD runs on the CPU"."""
    return reason.partition(" runs on ")[0]


def on_simulator(candidate: Result, saved: Result) -> list[Check]:
    """On Qualcomm's simulator, placement is the real compiler's. Our emulation only predicts it."""
    is_simulated = any(row.simulator in candidate.runtime for row in registry.built_in().values())
    if candidate.source != "emulated" or not is_simulated or not (layers := newly_fallen(candidate, saved)):
        return []
    message = f"coverage regressed: more layers fall back from the device than in the baseline: {layers}"
    value, baseline = candidate.metrics.get("coverage"), saved.metrics.get("coverage")
    return [
        Check(
            metric="coverage",
            kind="stored",
            verdict="regressed",
            value=value,
            baseline=baseline,
            message=message,
        )
    ]
