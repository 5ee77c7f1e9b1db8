"""Chooses the metrics that get a column in a table, and marks their values."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.results.metrics import WORST_CLASS, built_in, count_behind, percentile_of
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.percentiles import calls_needed
from pytest_infer.wording import figure

LEGEND = {
    "!": "failed its check",
    "?": "check not settled",
    "~": "too few calls for this percentile",
    "*": "this CPU's timing, not the device's",
}


def shown_metrics(results: Sequence[Result]) -> list[str]:
    """The columns in order: the main scores, timings, other scores, then any metric with a limit."""
    failed = {check.metric for result in results for check in result.checks if check.fails}
    scores = {
        name: None
        for result in results
        for name, score in result.scores.items()
        if not name.endswith(WORST_CLASS) or not score.worst_of or name in failed
    }
    timings = {name: None for result in results for name in _shown_timings(result)}
    limited = {check.metric: None for result in results for check in result.checks if _worth_a_column(check)}
    leading = [name for name in ("top1", "top5") if name in scores] or list(scores)[:1]
    on_a_dla = [each for each in results if "dla" in f"{each.backend} {each.device}"]
    placed = [name for name in ("coverage", "dla_segments") if any(name in each.metrics for each in on_a_dla)]
    return list(dict.fromkeys([*leading, *timings, *scores, *placed, *limited]))


def _worth_a_column(check: Check) -> bool:
    """True for a limit, except one on full coverage, which is too common to be worth the width."""
    return bool(check.bound) and (check.metric, check.value, check.verdict) != ("coverage", 1, "ok")


def _shown_timings(result: Result) -> list[str]:
    usual = {name: info for name in result.metrics if (info := built_in(name)) and info.in_table}
    if any(info.unit == "ms" for info in usual.values()):
        return list(usual)
    # Some tools' logs have neither a mean nor p99.
    return [*usual, *filter(percentile_of, result.metrics)]


def value_and_marks(result: Result, metric: str) -> tuple[str, str]:
    """A metric's value as text, and its marks from `LEGEND`."""
    checks = [check for check in result.checks if check.metric == metric]
    is_open = any(check.verdict == "inconclusive" for check in checks)
    mark = "!" if any(check.fails for check in checks) else "?" if is_open else ""
    if metric not in result.metrics:
        return "none" if mark else "", mark
    if result.is_emulator_timing(metric):
        mark = "*"
    elif parts := percentile_of(metric):
        count = count_behind(metric, result.metrics)
        mark = "~" + mark if count and count[0] < calls_needed(parts[1]) else mark
    return figure(result.metrics[metric]), mark
