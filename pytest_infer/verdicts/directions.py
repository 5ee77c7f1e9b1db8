"""Which way a user's own metric is better."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_infer.results.metrics import built_in, info_of, split_label
from pytest_infer.verdicts.limits import Limit


def direction(
    prefix: str, metric: str, stated: str | None, limits: Iterable[Limit], *, recorded: bool
) -> str:
    """`stated` is the user's `better=`, if any.

    A built-in name keeps its own direction. Otherwise `better=` decides, then a limit on one side only,
    and then the end of the name, such as `val_mae` or, for a recorded metric, `prepare_ms`.
    """
    if stated not in (None, "higher", "lower"):
        return str(stated)
    info = info_of(metric) if recorded else built_in(metric)
    by_name = info.better if info and info.better != "neither" else None
    if by_name and built_in(metric) and not split_label(metric)[0]:
        return by_name
    bounds = {limit.bound for limit in limits if limit.metric == prefix + metric}
    by_limit = "lower" if bounds == {"max"} else "higher" if bounds == {"min"} else None
    return stated or by_limit or by_name or "higher"
