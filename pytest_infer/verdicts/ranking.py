"""Ranks each model's cases by speed, and says which limits exclude each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import limits as limit_rules
from pytest_infer.verdicts.limits import Limit

# Each is a metric, and 1 if more of it is faster. The first that a case has stands for its speed.
_SPEEDS = (("qps", 1), ("tokens_per_s", 1), ("mean_ms", -1))


@dataclass(frozen=True)
class Candidate:
    """One timed case."""

    result: Result
    speed_metric: str
    values: dict[str, float]
    """Its speed, and each limited metric that was measured for its configuration."""
    exclusions: list[str]
    doubts: list[str]
    """Limits that it keeps, and that too few calls were made to settle."""


@dataclass(frozen=True)
class Ranking:
    """The cases of one model whose speeds can be compared, fastest first."""

    model: str
    source: str
    candidates: list[Candidate]

    @property
    def kept(self) -> list[Candidate]:
        return [each for each in self.candidates if not each.exclusions]


def rank(results: Sequence[Result], everything: Sequence[Result], limits: Sequence[Limit]) -> list[Ranking]:
    """Ranks `results`. A score may come from any case of `everything` that has the same configuration."""
    alike: defaultdict[object, list[Result]] = defaultdict(list)
    for result in everything:
        alike[_configuration(result)].append(result)
    groups: defaultdict[tuple[str, str, str], list[Candidate]] = defaultdict(list)
    for result in results:
        if speed := _speed_of(result):
            candidate = _candidate(result, speed, alike[_configuration(result)], limits)
            groups[result.model or result.id.partition("[")[0], result.source, speed].append(candidate)
    return [
        Ranking(model, source, sorted(each, key=lambda one: -_sign(speed) * one.values[speed]))
        for (model, source, speed), each in groups.items()
    ]


def value_of(result: Result, metric: str) -> float | None:
    """A whole percentile that no limit asked for when the case ran is read from its quantiles."""
    if metric in result.metrics:
        return result.metrics[metric]
    prefix, percent = percentile_of(metric) or ("", math.nan)
    quantiles_ms = result.quantiles_ms.get(prefix, ())
    return quantiles_ms[int(percent)] if percent.is_integer() and len(quantiles_ms) == 101 else None


def _configuration(result: Result) -> object:
    """Threads change no answer. A case with no model has nothing to tie it to another."""
    return (*result.key[1:], repr(sorted(result.options.items()))) if result.model else result.key


def _speed_of(result: Result) -> str | None:
    names = (
        each.name(metric)
        for each in result.benchmarks()[:1]
        for metric, _ in _SPEEDS
        if metric in each.metrics
    )
    return next(names, None)


def _sign(speed_metric: str) -> int:
    return next(sign for metric, sign in _SPEEDS if speed_metric.endswith(metric))


def _candidate(result: Result, speed: str, alike: Sequence[Result], limits: Sequence[Limit]) -> Candidate:
    values, exclusions, doubts = {speed: result.metrics[speed]}, list(_faults(result)), []
    for given in limits:
        limit = given.for_metrics({name for each in alike for name in each.metrics})
        found = [value] if (value := value_of(result, limit.metric)) is not None else []
        found = found or [each.metrics[limit.metric] for each in alike if limit.metric in each.better]
        if not found:
            exclusions.append(f"{limit.metric} was not measured for it")
            continue
        # Where several tests scored it, the worst value has to keep the limit.
        values[limit.metric] = min(found) if limit.bound == "min" else max(found)
        check = limit_rules.judge_reported(limit, {**result.metrics, **values})
        exclusions += [str(check.message)] * (check.verdict == "breached")
        doubts += [limit.metric] * (check.verdict == "inconclusive")
    return Candidate(result, speed, values, exclusions, doubts)


def _faults(result: Result) -> Iterator[str]:
    if result.source == "emulated":
        yield "it was emulated, so its speed is not the device's"
    elif result.has_incomplete_estimate:
        yield "its estimate leaves out the layers on the CPU"
    if result.outcome not in ("passed", "xpassed"):
        yield f"its test's outcome was {result.outcome}"
