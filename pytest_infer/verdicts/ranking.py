"""Ranks each model's cases by speed, and says which limits exclude each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import limits as limit_rules
from pytest_infer.verdicts.limits import Limit

# Each is a metric, and 1 if more of it is faster. The first that a case has stands for its speed.
_SPEEDS = (("qps", 1), ("tokens_per_s", 1), ("mean_ms", -1))
_FAILED = ("failed", "error")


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
    untimed: Sequence[Result] = ()
    """Where the model has no timed case, those that failed before they could be timed."""

    @property
    def kept(self) -> list[Candidate]:
        return [each for each in self.candidates if not each.exclusions]


def rank(results: Sequence[Result], everything: Sequence[Result], limits: Sequence[Limit]) -> list[Ranking]:
    """Ranks `results`. A score may come from any case of `everything` that has the same configuration."""
    alike: defaultdict[object, list[Result]] = defaultdict(list)
    for result in everything:
        alike[_configuration(result)].append(result)
    files: defaultdict[object, set[str | None]] = defaultdict(set)
    for result in results:
        if _speed_of(result):
            files[result.key[1:]].add(result.source_sha256)
    # Files in several folders may have one name, as in `*/model.onnx`.
    shared = {result.model for result in results if len(files[result.key[1:]]) > 1}
    groups: defaultdict[tuple[str, str, str], list[Candidate]] = defaultdict(list)
    for result in results:
        if speed := _speed_of(result):
            candidate = _candidate(result, speed, alike[_configuration(result)], limits)
            groups[_model_of(result, shared), result.source, speed].append(candidate)
    timed = {model for model, _, _ in groups}
    failed: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.model and result.outcome in _FAILED and _model_of(result, shared) not in timed:
            failed[_model_of(result, shared), result.source].append(result)
    return [
        Ranking(model, source, sorted(each, key=lambda one: -_sign(speed) * one.values[speed]))
        for (model, source, speed), each in groups.items()
    ] + [Ranking(model, source, [], each) for (model, source), each in failed.items()]


def _model_of(result: Result, shared_names: Collection[str | None]) -> str:
    test = result.id.partition("[")[0]
    return test if not result.model else result.model + f" of {test}" * (result.model in shared_names)


def value_of(result: Result, metric: str) -> float | None:
    """A whole percentile that no limit asked for when the case ran is read from its quantiles."""
    if metric in result.metrics:
        return result.metrics[metric]
    prefix, percent = percentile_of(metric) or ("", math.nan)
    quantiles_ms = result.quantiles_of(prefix)
    return quantiles_ms[int(percent)] if percent.is_integer() and len(quantiles_ms) == 101 else None


def _configuration(result: Result) -> object:
    """Threads change no answer. A case with no model has nothing to tie it to another."""
    options = repr(sorted(result.options.items()))
    return (*result.key[1:], result.source_sha256, options) if result.model else result.key


def _speed_of(result: Result) -> str | None:
    names = (
        each.name(metric) for each in result.benchmarks[:1] for metric, _ in _SPEEDS if metric in each.metrics
    )
    return next(names, None)


def _sign(speed_metric: str) -> int:
    return next(sign for metric, sign in _SPEEDS if speed_metric.endswith(metric))


def _candidate(result: Result, speed: str, alike: Sequence[Result], limits: Sequence[Limit]) -> Candidate:
    values, exclusions, doubts = {speed: result.metrics[speed]}, list(_faults(result)), []
    for given in limits:
        limit = given.for_metrics({name for each in alike for name in each.metrics})
        found = [value] if (value := value_of(result, limit.metric)) is not None else []
        lenders = [] if found else [each for each in alike if limit.metric in each.scores]
        found += [each.metrics[limit.metric] for each in lenders]
        exclusions += [
            f"{each.id}, which measured its {limit.metric}, failed"
            for each in lenders
            if each.outcome in _FAILED
        ]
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
