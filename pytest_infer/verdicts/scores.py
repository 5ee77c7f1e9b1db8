"""Compares today's accuracy, and other scores, with a baseline's."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Callable, Sequence

from pytest_infer.errors import InputError
from pytest_infer.results.metrics import built_in
from pytest_infer.results.schema import Check, Result, Verdict
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.tolerances import Tolerances
from pytest_infer.wording import figure, listed

_DEFAULT_TOLERANCE = 0.001
_NAMED_SAMPLES = 10
_MAX_SAMPLES = 10**7
_ROUNDING = 1e-9


def pack(right: Sequence[bool]) -> str:
    """Which samples were right, as short text: a bit each, first sample first, deflated, in base64."""
    bits = "".join("1" if each else "0" for each in right)
    size = math.ceil(len(bits) / 8)
    return base64.b64encode(
        zlib.compress(int(bits.ljust(size * 8, "0"), 2).to_bytes(size, "big"), 9)
    ).decode()


def unpack(text: str, count: int) -> list[bool]:
    size = math.ceil(count / 8)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), size + 1)
    except (ValueError, zlib.error):
        data = b""
    if len(data) != size:
        raise InputError("The baseline's record of right samples is damaged. Restore the file, or save anew.")
    return [bit == "1" for bit in f"{int.from_bytes(data, 'big'):0{size * 8}b}"[:count]]


def check(
    metric: str,
    today: Result,
    saved: Result,
    tolerances: Tolerances,
    sample_ids: Callable[[], Sequence[str]] = tuple,
) -> Check:
    if metric not in saved.metrics:
        return Check(metric=metric, kind="stored", verdict="new")
    value, before = today.metrics[metric], saved.metrics[metric]
    ours, theirs = today.scored_on.get(metric, {}), saved.scored_on.get(metric, {})
    message: str | None = None
    if changed := differences(ours, theirs, ("dataset", "samples")):
        message = f"scores are not compared, since the data is not the baseline's: {changed}"
        return Check(metric=metric, kind="stored", verdict="unjudged", message=message)
    if (tolerance := tolerances.accuracy) is None:
        is_fraction = today.better[metric] == "higher" and 0 <= before <= 1 and "samples" in ours
        # In a score that counts no samples, one sample in ten would excuse far too much.
        is_share = is_fraction and (not (info := built_in(metric)) or info.counted)
        tolerance = max(_DEFAULT_TOLERANCE, 1 / ours["samples"] if is_share else 0)
    loss = before - value if today.better[metric] == "higher" else value - before
    verdict: Verdict = "regressed" if loss > tolerance + _ROUNDING else "ok"
    if verdict == "regressed":
        lines = [
            f"{metric} regressed: {figure(value)} against the baseline's {figure(before)}, and "
            f"{tolerance:.4g} is allowed. "
            f"{tolerances.flag_prefix}accuracy-tolerance={_rounded_up(loss):g} would pass."
        ]
        if "right" in ours and "right" in theirs and "samples" in ours:
            ids = sample_ids() or [str(position) for position in range(min(ours["samples"], _MAX_SAMPLES))]
            lines.append(_flips(ours["right"], theirs["right"], ids))
        if changed := differences(today.machine | today.runtime, saved.machine | saved.runtime):
            lines.append(f"Answers can differ by machine and runtime, and these do: {changed}.")
        message = "\n  ".join(lines)
    return Check(
        metric=metric,
        kind="stored",
        verdict="improved" if -loss > tolerance + _ROUNDING else verdict,
        value=value,
        baseline=before,
        change=value - before,
        tolerance=tolerance,
        message=message,
    )


def _rounded_up(loss: float) -> float:
    step: float = 10.0 ** (math.floor(math.log10(loss)) - 2)
    return math.ceil(loss / step - _ROUNDING) * step


def _flips(today: str, saved: str, ids: Sequence[str]) -> str:
    states = list(zip(ids, unpack(saved, len(ids)), unpack(today, len(ids)), strict=True))
    lost = [name for name, before, now in states if before and not now]
    gained = sum(now and not before for _, before, now in states)
    return (
        f"{len(lost)} of {len(ids)} samples went from right to wrong, and {gained} the other way. "
        f"Now wrong: {listed(lost, _NAMED_SAMPLES)}."
    )
