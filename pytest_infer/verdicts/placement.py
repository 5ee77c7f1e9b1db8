"""Judges where layers run, for results whose timings could not show that some have left the device."""

from __future__ import annotations

from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import Check, Result


def newly_fallen(today: Result, saved: Result) -> str:
    """The layers to blame, if more fall back than did. They are counted, since exporters rename them."""
    if len(today.fallbacks) <= len(saved.fallbacks):
        return ""
    return listed_fallbacks(
        {name: why for name, why in today.fallbacks.items() if name not in saved.fallbacks}
    )


def on_simulator(today: Result, saved: Result) -> list[Check]:
    """On Qualcomm's simulator, placement is the real compiler's. Our emulation only predicts it."""
    if today.source != "emulated" or "qnn" not in today.runtime or not (layers := newly_fallen(today, saved)):
        return []
    message = f"coverage regressed: more layers fall back from the device than in the baseline: {layers}"
    value, baseline = today.metrics.get("coverage"), saved.metrics.get("coverage")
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
