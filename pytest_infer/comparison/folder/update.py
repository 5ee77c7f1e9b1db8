"""What a passing run changes in a baseline's entry. Nothing here lowers the bar without being told to."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from pytest_infer.results import migrate
from pytest_infer.results.by_label import Measurements
from pytest_infer.results.measurement import Measurement, ModelIdentity, Rescored, Score, Scores, Timings
from pytest_infer.results.metrics import TOKEN_MEDIANS, direction_of, split_label
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import stored
from pytest_infer.verdicts.acceptance import CASE

_MAX_HISTORY = 20
_DIGITS = 6
_ROUNDING = 1e-9
_NAMES = (
    "id",
    "test",
    "outcome",
    "model",
    "backend",
    "precision",
    "batch",
    "swept",
    "pipeline",
    "recipe",
    "saved_at",
)


def accepted(result: Result) -> Result:
    """The candidate as an entry, without what varies from run to run and means nothing later."""
    dropped = {name for name in result.metrics if name == "build_ms" or result.is_emulator_timing(name)}
    return replace(
        result,
        id=result.test or result.id,
        renamed_from=None,
        supersedes=None,
        accepted={},
        to_accept=None,
        compared_with=None,
        baseline_commit=None,
        device=None,
        host=None,
        worker=None,
        attempt=None,
        measurements=Measurements(tuple(map(_as_stored, result.measurements))).without(dropped),
        layers=[],
        checks=[],
        notes=[],
        message=None,
    )


def stamped(result: Result, commit: str | None, *, is_clean: bool) -> Result:
    """A result with the commit that it was measured at. Only a clean one can stand for its code."""
    code = commit if is_clean else None
    stamps = (
        each if each.operation == "load" else replace(each, commit=code) for each in result.measurements
    )
    return replace(result, saved_at=commit, measurements=Measurements(tuple(stamps)))


def carried(entry: Result) -> Result:
    """An entry of another baseline, or a row of a report that served as one, as an entry of this one."""
    return entry if any(each.history for each in entry.timings.values()) else accepted(entry)


def restored(row: Result) -> Result:
    """A failed row of a report, as an entry: it has the values that it was itself compared with."""
    values = {c.metric: c.baseline for c in row.checks if c.kind == "stored" and c.baseline is not None}
    dropped = []
    for name in values:
        prefix, plain = split_label(name)
        # These describe the failed row's calls, and would excuse the slowdown that they show.
        if plain == "qps":
            dropped += [prefix + each for each in ("min_ms", "relative_time", "cpu_wait")]
        elif plain in TOKEN_MEDIANS:
            dropped.append(name.removesuffix("_ms") + "_min_ms")

    def restore(measured: Measurement) -> Measurement:
        metrics = {name: values.get(measured.name(name), value) for name, value in measured.metrics.items()}
        if not isinstance(measured, Scores):
            return replace(measured, metrics=metrics)
        # Its models are those that failed, so they must not stand in for the baseline's.
        scores = {
            name: replace(each, per_sample=each.rescored.per_sample or each.per_sample, rescored=Rescored())
            if each.worst_of
            else Score(value=metrics[name], better=each.better, on=each.on)
            if measured.name(name) in values
            else replace(each, by=ModelIdentity(), rescored=Rescored())
            for name, each in measured.scores.items()
        }
        return replace(measured, metrics=metrics, scores=scores)

    return replace(row, measurements=Measurements(tuple(map(restore, row.measurements))).without(dropped))


def advanced(saved: Result, result: Result, judged: Result | None) -> Result:
    """The entry after a run that passed. `judged` is the entry that the run was compared with.

    That differs from `saved` if another run has saved since. Speed and each score are updated separately,
    so that a gain in one lets no loss in another through.
    """
    candidate = accepted(result)
    saved = migrate.in_terms_of(saved, result.machine)
    if (result.supersedes and saved == judged) or result.accepted.keys() & {CASE, "runtime"}:
        return candidate
    entry = replace(saved, **{name: getattr(candidate, name) for name in _NAMES})
    for measured in candidate.measurements:
        if isinstance(measured, Scores):
            for metric in measured.scores:
                if measured.scores[metric].worst_of:
                    _advance_groups(entry, measured, metric, result, saved, judged)
                elif measured.name(metric) in result.accepted:
                    entry.add(
                        replace(
                            measured, metrics=_figures(measured), scores={metric: measured.scores[metric]}
                        )
                    )
                else:
                    _advance_score(entry, measured, metric, result, saved, judged)
    is_judged = judged and _timings_of(judged) == _timings_of(saved)
    if not saved.comparable_timings or is_judged or result.accepted:
        _advance_timings(entry, candidate, result, saved)
    return without_unmeasured(entry, result, only=result.accepted)


def without_unmeasured(entry: Result, result: Result, only: Collection[str] | None = None) -> Result:
    """The entry without the scores and benchmarks that its test has stopped measuring, or `only` those."""
    scores = entry.scores.keys() - result.metrics.keys()
    labels = entry.timings.keys() - result.timings.keys()
    if only is not None:
        scores &= set(only)
        labels = {label for label in labels if set(_speeds([entry.timings[label]])) & set(only)}
    return replace(entry, measurements=entry.measurements.without_timings(labels).without(scores))


def _as_stored(measured: Measurement) -> Measurement:
    metrics = {
        n: value if isinstance(value, int) else _rounded(value) for n, value in measured.metrics.items()
    }
    if isinstance(measured, Scores):
        scores = {
            name: replace(each, value=each.value if each.rescored.mean is None else each.rescored.mean)
            for name, each in measured.scores.items()
        }
        scores = {name: replace(each, rescored=Rescored()) for name, each in scores.items()}
        return replace(measured, metrics=metrics, scores=scores, differences={})
    if isinstance(measured, Timings):
        rates = (
            []
            if measured.timed_on is None
            else [stored.unhindered_qps(measured.metrics, measured.rate_metric)]
        )
        return replace(
            measured, metrics=metrics, quantiles_ms={}, curve=[], history=list(map(_rounded, rates))
        )
    return replace(measured, metrics=metrics)


def _advance_score(
    entry: Result, measured: Scores, metric: str, result: Result, saved: Result, judged: Result | None
) -> None:
    """Sets one score of `entry` to the candidate's, or to the bar that the candidate did not beat."""
    name, score = measured.name(metric), measured.scores[metric]
    check = next((each for each in result.checks if each.metric == name and each.kind != "limit"), None)
    verdict = "improved" if check and _is_best_so_far(check, score) else check and check.verdict
    old, rescored = saved.scores.get(name), result.scores[name].rescored
    if old and verdict != "unjudged" and result.batch == saved.batch and _alike(measured, score, saved, name):
        gain = (score.value - old.value) * (-1 if score.better == "lower" else 1)
        gains_values = gain >= 0 and score.per_sample and not old.per_sample
        if not (gains_values or (verdict in ("new", "improved") and gain > 0)):
            # The value stays. An entry that has no model to score again gains the candidate's.
            by = old.by if old.by.model else score.by
            score = replace(score, value=old.value, per_sample=old.per_sample, by=by)
    elif old and (judged is None or judged.scores.get(name) != old):
        # Another run has changed this score since, and the candidate's cannot be compared with that.
        return
    elif old and rescored.stays and verdict != "improved":
        score = old
    elif rescored.baseline is not None and verdict != "improved":
        by = old.by if old and old.by.model else score.by
        score = replace(score, value=rescored.baseline, per_sample=rescored.per_sample, by=by)
    entry.add(replace(measured, metrics=_figures(measured), scores={metric: score}))


def _advance_groups(
    entry: Result, measured: Scores, metric: str, result: Result, saved: Result, judged: Result | None
) -> None:
    """Sets the values that a score's classes or slices are compared with."""
    name, score = measured.name(metric), measured.scores[metric]
    old, rescored = saved.scores.get(name), result.scores[name].rescored
    is_accepted = result.accepted.keys() & {name, measured.name(str(score.worst_of))}
    # Another run may have changed them since, and the candidate's cannot be compared with those.
    if old and not is_accepted and (rescored.stays or judged is None or judged.scores.get(name) != old):
        return
    score = replace(score, per_sample=rescored.per_sample or score.per_sample)
    if old and (old.per_sample, old.slices) == (score.per_sample, score.slices):
        score = replace(score, value=old.value)
    entry.add(replace(measured, metrics=_figures(measured), scores={metric: score}))


def _is_best_so_far(check: Check, score: Score) -> bool:
    """True for a gain beyond the tolerance, even one that could be chance."""
    gain = (check.change or 0) * (-1 if score.better == "lower" else 1)
    return check.verdict == "ok" and gain > (check.tolerance or 0) + _ROUNDING


def _figures(measured: Scores) -> dict[str, float]:
    return {name: value for name, value in measured.metrics.items() if name not in measured.scores}


def _alike(measured: Scores, score: Score, saved: Result, name: str) -> bool:
    """True if an entry's score is on the same data as this one, and was not made by another method."""
    holder = saved.measurements.holder_of(name)
    other_method = holder and holder.operation == measured.operation and holder.method != measured.method
    return score.on.is_same(saved.scores[name].on) and not other_method


def _timings_of(entry: Result) -> object:
    timed = {label: each.timed_on for label, each in entry.comparable_timings.items()}
    speeds = {name: entry.metrics[name] for name in _speeds(entry.comparable_timings.values())}
    return entry.model_sha256, entry.options, timed, speeds


def _speeds(timings: Iterable[Timings]) -> list[str]:
    return [each.name(name) for each in timings for name in each.speed_metrics]


def _advance_timings(entry: Result, candidate: Result, result: Result, saved: Result) -> None:
    def is_unjudged(kind: str, timings: Iterable[Timings]) -> bool:
        speeds = _speeds(timings)
        return any(c.kind == kind and c.metric in speeds and c.verdict == "unjudged" for c in result.checks)

    timed = candidate.comparable_timings
    # An accepted slowdown replaces the timings and their model, as a gain does.
    is_accepted = any(
        name in result.metrics and result.kind_of(name) == "timing"
        for name in result.accepted.keys() - result.scores.keys()
    )
    faster, first = (
        _faster(result) or is_accepted or "coverage" in result.accepted,
        not entry.comparable_timings,
    )
    improved = {
        check.metric for check in result.checks if check.verdict == "improved"
    } | result.accepted.keys()
    if "model_mb" in candidate.metrics.keys() - candidate.scores.keys() and (
        "model_mb" in improved or "model_mb" not in entry.metrics
    ):
        entry.add(Measurement(operation="load", metrics={"model_mb": candidate.metrics["model_mb"]}))
    elsewhere = saved.batch != candidate.batch or (entry.machine, entry.threads) != (
        candidate.machine,
        candidate.threads,
    )
    if not timed and not first:
        return
    if timed and (faster or first or elsewhere):
        # The entry has one machine and one timed model, so benchmarks that did not run now cannot stay.
        entry.measurements = entry.measurements.without_timings(
            entry.comparable_timings.keys() - timed.keys()
        )
        entry.machine, entry.runtime, entry.threads = candidate.machine, candidate.runtime, candidate.threads
    more_complete = candidate.source == "estimated" and len(candidate.fallbacks) < len(entry.fallbacks)
    new_model = (
        faster or first or more_complete or not entry.model_sha256 or is_unjudged("paired", timed.values())
    )
    if new_model:
        for name in ("model_sha256", "source_sha256", "options", "computed_in", "fallbacks"):
            setattr(entry, name, getattr(candidate, name))
    for figures in (each for each in candidate.measurements if not isinstance(each, Scores | Timings)):
        # What a load reports belongs to the model, so it stays for as long as that does.
        stays = figures.operation == "load" and not new_model
        # The size has a bar of its own, so that small growths add up.
        kept = entry.metrics if stays else {"model_mb"} if saved.batch == candidate.batch else ()
        new = {name: value for name, value in figures.metrics.items() if figures.name(name) not in kept}
        entry.add(replace(figures, metrics=new))
    for label, measured in timed.items():
        old = entry.comparable_timings.get(label)
        # The label may have been a benchmark's and be a generation's now, or the other way round.
        alike = old and (old.rate_metric, old.method) == (measured.rate_metric, measured.method)
        if old and alike and not (elsewhere or is_unjudged("stored", [measured])):
            # A resource stays until it improves by itself, even where the speed is replaced.
            resources = {n for n in old.metrics if candidate.kind_of(old.name(n)) == "resource"}
            gains = {n for n in resources if old.name(n) in improved}
            measured = _merged(old, measured, (resources if faster else set(old.metrics)) - gains, faster)
        # The code that the pairs were timed against stays the bar. Where there were none, the latest serves.
        was_paired = any(
            c.kind == "paired" and c.verdict != "unjudged" and c.metric in _speeds([measured])
            for c in result.checks
        )
        is_bar = old and old.commit and was_paired and not faster and saved.key == candidate.key
        measured = replace(
            measured, commit=old.commit if old and is_bar else timed[label].commit or measured.commit
        )
        entry.measurements = entry.measurements.with_timings(measured)


def _merged(old: Timings, new: Timings, kept: Iterable[str], faster: bool) -> Timings:
    """One label's timings after a run that was judged. `kept` are the metrics whose stored values stay."""
    metrics = {**old.metrics, **new.metrics, **{name: old.metrics[name] for name in kept}}
    if faster:
        return replace(new, metrics=metrics)
    if old.timed_on != new.timed_on:
        return replace(old, metrics=metrics)
    history = _history(old.history, new.history)
    return replace(old, metrics=metrics, history=history, timed_data=new.timed_data or old.timed_data)


def _history(on_record: Sequence[float], latest: Sequence[float]) -> Sequence[float]:
    """Adds a run's rate, unless that would widen the stored tolerance and so let slower runs pass."""
    longer = [*on_record, *latest][-_MAX_HISTORY:]
    return longer if stored.default_tolerance(longer) <= stored.default_tolerance(on_record) else on_record


def _faster(result: Result) -> bool:
    """True if the candidate's timings are better than the entry's, and worse in no way."""
    speeds = [check for check in result.checks if check.metric in _speeds(result.comparable_timings.values())]
    speeds = [check for check in speeds if check.kind == "paired"] or speeds
    # One part of a request may get faster alone, if the other is not the least bit slower.
    verdicts = {
        check.verdict
        for check in speeds
        if not (
            split_label(check.metric)[1] in TOKEN_MEDIANS
            and check.verdict == "ok"
            and (check.change or 0) <= 0
        )
    }
    # A faster model with a worse tail would lower the bar for the next one's tail.
    worse_tail = any(
        check.kind == "paired" and direction_of(check.metric) == "lower" and (check.low or 0) > 0
        for check in result.checks
    )
    return not worse_tail and "improved" in verdicts and verdicts <= {"improved", "new"}


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
