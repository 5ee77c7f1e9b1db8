"""Absolute limits: reading them from a marker's arguments, and comparing values with them."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pytest_infer import settings
from pytest_infer.errors import InputError, suggest
from pytest_infer.models.model import Model, is_selected
from pytest_infer.results.metrics import (
    SENSED,
    SUSTAINED,
    WORST_SLICE,
    built_in,
    count_behind,
    percentile_of,
    token_series_of,
    with_at_sign,
)
from pytest_infer.results.schema import Check, Verdict
from pytest_infer.settings.secrets import masked
from pytest_infer.verdicts import percentiles
from pytest_infer.wording import figure

DROP = "_drop"
"""Ends the name of a score's loss against the reference."""
_SELECTORS = ("backend", "precision", "batch", "threads", "model", "target")
_COMMON = ("min_top1", "min_top5", "min_qps", "max_mean_ms", "max_p99_ms", "min_cosine")


@dataclass(frozen=True)
class Limit:
    """One bound on one metric, such as `min_top1=0.75`."""

    bound: Literal["min", "max"]
    metric: str
    value: float

    def __str__(self) -> str:
        return f"{self.bound}_{self.metric}={self.value:.12g}".replace("max_max_temp_c", "max_temp_c")

    def for_metrics(self, measured: Container[str]) -> Limit:
        """Takes `recall_at_5` for `recall@5`, unless the test has a metric of that very name."""
        plain = self.metric.removesuffix(DROP)
        is_alias = plain not in measured and with_at_sign(plain) in measured
        return replace(self, metric=with_at_sign(self.metric)) if is_alias else self

    def check(self, verdict: Verdict, value: float | None, message: str | None = None) -> Check:
        return Check(
            metric=self.metric,
            kind="limit",
            verdict=verdict,
            value=value,
            bound=self.bound,
            limit=self.value,
            message=message,
        )


@dataclass(frozen=True)
class LimitSet:
    """The limits of one `infer_limits` marker, and the cases that they cover."""

    limits: tuple[Limit, ...]
    selectors: Mapping[str, tuple[object, ...]]
    models: tuple[object, ...] = ()
    """The model selector as it was given: names, paths and Models."""
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each option that it selects on, the values, as text."""

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], *, needs_limit: bool = True) -> LimitSet:
        selectors = {key: _selector(key, arguments[key]) for key in _SELECTORS if key in arguments}
        limits = tuple(
            _limit(key, value) for key, value in arguments.items() if key not in (*_SELECTORS, "options")
        )
        if needs_limit and not limits:
            raise InputError("infer_limits sets no limit. Add one, such as min_top1=0.75.")
        given = settings.checked(
            settings.backend_options, arguments.get("options", {}), "infer_limits(options=)"
        )
        options = {
            key.rpartition(":")[2]: tuple(map(_as_text, _listed(value)))
            for key, value in masked(given).items()
        }
        return cls(limits, selectors, _listed(arguments.get("model", ())), options)

    def for_model(self, model: Model | None, folder: Path) -> LimitSet:
        """Adds the model's name to a selector that gives its file or path. A case holds only the name."""
        if model is None or not any(is_selected(model, each, folder) for each in self.models):
            return self
        return replace(self, selectors={**self.selectors, "model": (*self.selectors["model"], model.name)})

    def covers(self, case: Mapping[str, Any]) -> bool:
        """An option that a case leaves at its default has the value None."""
        return all(case[key] in values for key, values in self.selectors.items()) and all(
            _as_text(case["options"].get(key)) in values for key, values in self.options.items()
        )

    def __str__(self) -> str:
        shown = dict(self.selectors)
        # Two files in different folders may have the same name.
        if paths := [each for each in self.models if isinstance(each, os.PathLike)]:
            others = tuple(each for each in self.models if each not in paths)
            shown["model"] = (*_selector("model", others), *sorted(map(os.fspath, paths)))
        chosen = [f"{key}={','.join(map(str, values))}" for key, values in {**shown, **self.options}.items()]
        return f"infer_limits({', '.join([*chosen, *map(str, self.limits)])})"


def _listed(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def _as_text(value: object) -> str:
    """A flag gives "true" and "1" where a marker gives True and 1."""
    return str(value).lower()


def _selector(key: str, value: object) -> tuple[object, ...]:
    if key in ("model", "target"):
        return tuple(sorted(str(getattr(item, "name", item)) for item in _listed(value)))
    parse = settings.counts if key in ("batch", "threads") else settings.names
    return tuple(settings.checked(parse, value, f"infer_limits({key}=)"))


def _limit(key: str, value: object) -> Limit:
    bound, _, metric = key.partition("_")
    if bound not in ("min", "max") or not metric:
        raise InputError(
            f"infer_limits has no argument {key!r}. {suggest(key, [*_SELECTORS, 'options', *_COMMON])} "
            "A limit is min_<metric> or max_<metric>."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"infer_limits({key}=) cannot be {value!r}: give a finite number.")
    # A user may record the other built-in names, such as f1, as percentages.
    if metric in ("top1", "top5", "coverage", "quantised_share", "top1_agreement") and float(value) > 1:
        raise InputError(f"infer_limits({key}=) cannot be {value!r}: {metric} is a fraction from 0 to 1.")
    # The metric's own name starts with max_, and nobody would write that twice.
    metric = key if key == "max_temp_c" else metric
    return Limit("min" if bound == "min" else "max", metric, float(value))


def judge(limit: Limit, value: float) -> Check:
    if value >= limit.value if limit.bound == "min" else value <= limit.value:
        return limit.check("ok", value)
    return limit.check("breached", value, _breach(limit, value))


def judge_reported(limit: Limit, metrics: Mapping[str, float]) -> Check:
    """Judges a value that cannot be measured again. A percentile of too few calls settles nothing."""
    check = judge(limit, metrics[limit.metric])
    if (parts := percentile_of(limit.metric)) and limit.bound == "max" and check.verdict == "ok":
        needed = percentiles.calls_needed(parts[1])
        count, unit = count_behind(limit.metric, metrics) or (needed, "")
        if count < needed:
            doubt = f"it takes at least {needed} {unit}, and the log has {count:g}; run its tool for longer"
            return limit.check("inconclusive", check.value, f"{limit} is not settled: {doubt}")
    return check


def judge_percentile(
    limit: Limit, percent: float, value: float, calls: int, slow_calls: int, unit: str = "calls"
) -> Check:
    verdict = percentiles.judge(calls, slow_calls, percent)
    count = f"{slow_calls} of {calls} {unit} were slower"
    if verdict == "breached":
        return limit.check(verdict, value, f"{_breach(limit, value)}: {count}")
    if verdict == "ok":
        return limit.check(verdict, value)
    advice = "the limit is too near the true value, or --infer-max-duration is too short"
    if calls < (needed := percentiles.calls_needed(percent)):
        advice = f"it takes at least {needed} {unit}; raise --infer-max-duration, or limit a lower percentile"
    return limit.check(verdict, value, f"{limit} is not settled: {count}, and {advice}")


def unmeasured(limit: Limit, measured: Iterable[str]) -> Check:
    method = _method_behind(limit.metric)
    advice = suggest(limit.metric, _with_drops(limit, measured)) if measured else "The test measured nothing."
    if method and method not in map(_method_behind, measured):
        advice = f"Call infer.{method}() in the test."
    elif limit.metric.endswith(("energy_mj", *SENSED)):
        advice = "The device gave no such reading: docs/jetson.md says which sensors it takes."
    elif limit.metric.endswith(SUSTAINED):
        advice = "It takes a benchmark of 10 s or more, so give the test duration=10."
    elif WORST_SLICE in limit.metric and not any(WORST_SLICE in name for name in measured):
        advice = 'Give accuracy() its slices, as in by="region".'
    return limit.check(
        "breached", None, f"{limit.metric} was never measured, so {limit} cannot hold. {advice}"
    )


def _with_drops(limit: Limit, measured: Iterable[str]) -> list[str]:
    scores = (name for name in measured if limit.metric.endswith(DROP) and _method_behind(name) == "accuracy")
    return [*measured, *(name + DROP for name in scores if not name.endswith(("samples", DROP)))]


def _method_behind(metric: str) -> str | None:
    info = built_in(metric.removesuffix(DROP))
    if metric.endswith("capacity_qps"):
        return "capacity"
    return "generate" if token_series_of(metric) else info.measured_by if info else None


def _breach(limit: Limit, value: float) -> str:
    shown = figure(value)
    if float(shown) == limit.value or (float(shown) > limit.value) != (value > limit.value):
        shown = repr(value)
    return f"{limit.metric} is {shown}, {'below' if limit.bound == 'min' else 'above'} the limit {limit}"
