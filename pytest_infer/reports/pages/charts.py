"""Chooses what to plot. However large the run, there are few charts, and failures come first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from pytest_infer.reports.pages.document import (
    Bars,
    Chart,
    Curves,
    Section,
    Series,
    Shift,
    Shifts,
    Spread,
    Spreads,
    tone_of,
)
from pytest_infer.reports.pages.rows import Case, Change, by_subject, shortened, sourced
from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Result
from pytest_infer.wording import counted

_MAX_MODELS = 4
_MAX_SERIES = 8
_MAX_ROWS = 12
_MAX_OUTPUTS = 4
_MAX_BARS = 12
_MAX_LABEL_LENGTH = 40
_QPS = "samples per second"


@dataclass(frozen=True)
class _Run:
    """One benchmark of one case."""

    case: Case
    prefix: str

    @property
    def batch(self) -> int:
        return self.case.result.batch or 0

    def timing(self, *names: str) -> float | None:
        """The first of these that the case has. A logarithmic axis has no place for zero."""
        values = (self.case.result.metrics.get(self.prefix + name, 0) for name in names)
        return next((value for value in values if value > 0), None)

    def latencies_ms(self) -> list[float]:
        result = self.case.result
        values = result.quantiles_ms.get(self.prefix) or [
            value
            for name, value in result.timings(self.prefix).items()
            if name in ("min_ms", "max_ms") or ((parts := percentile_of(name)) and not parts[0])
        ]
        return sorted(value for value in values if value > 0)


_Variants = Mapping[str, Sequence[_Run]]


def speed(cases: Sequence[Case]) -> Section:
    """Only figures of one model and one source share a chart, and an emulated timing is in none."""
    by_model: defaultdict[str, list[_Run]] = defaultdict(list)
    scored: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
    for case in cases:
        result = case.result
        if result.better:
            scored[_configuration(result)].append(result)
        for prefix in dict.fromkeys(["", *result.timed_on, *result.quantiles_ms]):
            run = _Run(case, prefix)
            if result.source != "emulated" and (run.timing("qps", "mean_ms") or run.latencies_ms()):
                by_model[sourced(result.model or case.name.partition("[")[0], result)].append(run)
    drawn = filter(None, (_charts_of(subject, runs, scored) for subject, runs in by_model.items()))
    shown = list(islice(drawn, _MAX_MODELS))
    notes = []
    if more := sum(1 for _ in drawn):
        notes.append(f"Left out: the plots of {counted(more, 'more model')}. Those with failures come first.")
    if any(case.result.source == "emulated" for case in cases):
        notes.append("Emulated cases are not plotted, since their timings are not the device's.")
    return Section("Speed and accuracy", charts=[c for each in shown for c in each], note=" ".join(notes))


def _configuration(result: Result) -> tuple[object, ...]:
    return (*result.key[1:], repr(result.options))


def _charts_of(
    subject: str, runs: Sequence[_Run], scored: Mapping[tuple[object, ...], Sequence[Result]]
) -> list[Chart]:
    several_tests = len({run.case.test for run in runs}) > 1
    variants: defaultdict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        variants[_variant(run, several_tests)].append(run)
    chosen = {
        name: sorted(variants[name], key=lambda run: run.batch) for name in sorted([*variants][:_MAX_SERIES])
    }
    more = len(variants) - len(chosen)
    note = f"Left out: {counted(more, 'more variant')}." if more else ""
    result = runs[0].case.result
    charts = [
        _by_batch("Throughput", subject, sourced(_QPS, result), _throughputs(chosen), note),
        _by_batch("Latency", subject, sourced("ms per batch", result), _latencies(chosen), note),
        _trade_off(subject, chosen, scored, note),
        _spreads(subject, chosen, note),
    ]
    return [chart for chart in charts if chart]


def _variant(run: _Run, with_test: bool) -> str:
    """What tells a case from the model's others, apart from its batch size."""
    result = run.case.result
    test, _, parameters = run.case.name.partition("[")
    parameters = "".join(parameters.rsplit("]", 1)).removeprefix(f"{result.model}-")
    test, parameters = run.case.unbatched(test), run.case.unbatched(parameters)
    facts = [fact for fact in (result.backend, result.precision) if fact and not (with_test and fact in test)]
    own = parameters or "-".join(facts)
    parts = [test if with_test or not own else "", own, run.prefix.rstrip("_"), result.target]
    return " ".join(filter(None, parts))


def _throughputs(variants: _Variants) -> list[Series]:
    return [
        Series(_short(name), colour, _points(runs, "qps"))
        for colour, (name, runs) in enumerate(variants.items())
    ]


def _latencies(variants: _Variants) -> list[Series]:
    return [
        Series(_short(name), colour, _points(runs, "mean_ms"), _points(runs, "p99_ms"))
        for colour, (name, runs) in enumerate(variants.items())
    ]


def _points(runs: Sequence[_Run], metric: str) -> list[tuple[float, float]]:
    return [(run.batch, value) for run in runs if run.batch and (value := run.timing(metric))]


def _by_batch(what: str, subject: str, y_label: str, series: list[Series], note: str) -> Chart | None:
    series = [each for each in series if each.points]
    if len({batch for each in series for batch, _ in each.points}) < 2:
        return None
    key = "Solid lines are the mean, and dashed ones p99. " if any(each.tops for each in series) else ""
    return Curves(
        title=f"{what} against batch size",
        subject=subject,
        x_label="batch size",
        y_label=y_label,
        series=series,
        by_batch=True,
        note=(key + note).strip(),
    )


def _trade_off(
    subject: str, variants: _Variants, scored: Mapping[tuple[object, ...], Sequence[Result]], note: str
) -> Chart | None:
    def scores(run: _Run) -> dict[str, float]:
        """The case's own, or those of the first test that scored the same configuration."""
        result = run.case.result
        if not result.better and result.model:
            result = next(iter(scored.get(_configuration(result), ())), result)
        return {name: result.metrics[name] for name in result.gated_scores if name in result.metrics}

    names = [name for runs in variants.values() for run in runs for name in scores(run)]
    metric = "top1" if "top1" in names else next(iter(names), "")
    series = []
    for colour, (name, runs) in enumerate(variants.items()):
        found = sorted(
            (qps, scores(run)[metric], run.batch)
            for run in runs
            if (qps := run.timing("qps")) and metric in scores(run)
        )
        if found:
            tag = f"b{found[-1][2]}" if found[-1][2] else ""
            series.append(Series(_short(name), colour, [(qps, score) for qps, score, _ in found], tag=tag))
    if sum(len(each.points) for each in series) < 2:
        return None
    result = next(iter(variants.values()))[0].case.result
    return Curves(
        title="Accuracy against speed",
        subject=subject,
        x_label=sourced(_QPS, result),
        y_label=sourced(_short(metric), result),
        series=series,
        by_batch=False,
        note=f"A point for each batch size, of which the fastest is named. {note}".strip(),
    )


def _spreads(subject: str, variants: _Variants, note: str) -> Chart | None:
    found = [
        (run, Spread(_short(name + f" b{run.batch}" * bool(run.batch)), colour, values, *marks))
        for colour, (name, runs) in enumerate(variants.items())
        for run in runs
        if len(values := run.latencies_ms()) > 1
        for marks in [(run.timing("p50_ms"), run.timing("p99_ms"))]
    ]
    if not found:
        return None
    kept = sorted(sorted(range(len(found)), key=lambda i: not found[i][0].case.failed)[:_MAX_ROWS])
    more = f"Left out: {counted(len(found) - len(kept), 'more case')}." if len(kept) < len(found) else ""
    return Spreads(
        title="Latency distribution",
        subject=subject,
        x_label=sourced("ms per batch", found[0][0].case.result),
        rows=[found[i][1] for i in kept],
        note=" ".join(filter(None, ["Each tick is a percentile.", more, note])),
    )


def shifts(found: Sequence[Change]) -> list[Chart]:
    charts: list[Chart] = []
    for subject, group in by_subject(found).items():
        relative = not group[0].is_score
        better = {"Throughput": "; right is faster", "Latency": "; left is faster"}.get(subject, "")
        more = len(group) - _MAX_ROWS
        charts.append(
            Shifts(
                title=f"{subject} against the baseline",
                subject="",
                x_label=f"{'relative' if relative else 'absolute'} change{better}",
                rows=[_shift(change) for change in group[:_MAX_ROWS]],
                relative=relative,
                note=f"Left out: {counted(more, 'more change')}. Regressions come first." if more > 0 else "",
            )
        )
    return charts


def _shift(change: Change) -> Shift:
    check, result, allowed = change.check, change.case.result, None
    if check.tolerance is not None and change.is_score:
        allowed = check.tolerance if result.better[check.metric] == "lower" else -check.tolerance
    elif check.tolerance is not None and check.tolerance >= 0 and check.kind == "paired":
        # A stored check weighs more than this one figure, so its tolerance is no line on this axis.
        allowed = 1 / (1 + check.tolerance) - 1 if check.metric.endswith("qps") else check.tolerance
    metric = "" if check.metric == "qps" else check.metric
    kind = "" if change.is_score or check.kind == "paired" else check.kind
    label = _short(" ".join(filter(None, [change.case.name.removeprefix("test_"), metric, kind])))
    return Shift(
        sourced(label, result),
        tone_of(check.verdict),
        check.change or 0,
        None if check.low is None or check.high is None else (check.low, check.high),
        allowed,
    )


def errors(outputs: Sequence[tuple[Case, str]]) -> list[Chart]:
    counted_outputs = [(case, name) for case, name in outputs if case.result.differences[name].get("counts")]
    more = len(counted_outputs) - _MAX_OUTPUTS
    note = f"Left out: the plots of {counted(more, 'more output')}." if more > 0 else ""
    return [
        Bars(
            title="Values by their error",
            subject=f"{name} of {case.label}",
            x_label=sourced("absolute difference from the reference, up to", case.result),
            shares=_shares(case.result.differences[name]["counts"]),
            note=note if position == _MAX_OUTPUTS else "",
        )
        for position, (case, name) in enumerate(counted_outputs[:_MAX_OUTPUTS], 1)
    ]


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    """Smallest errors first. Decades that do not fit join the one above, whose bound holds for them too."""
    total = sum(counts.values()) or 1
    decades = sorted(counts, key=_bound)
    equal = [key for key in decades if _bound(key) == 0]
    others = decades[len(equal) :]
    shares = {"equal": sum(counts[key] for key in equal) / total} if equal else {}
    shares |= {shortened(key, 8): counts[key] / total for key in others[-_MAX_BARS:]}
    for key in others[:-_MAX_BARS]:
        shares[shortened(others[-_MAX_BARS], 8)] += counts[key] / total
    return shares


def _bound(key: str) -> float:
    try:
        return abs(float(key))
    except ValueError:
        return float("inf")


def _short(label: str) -> str:
    return shortened(label, _MAX_LABEL_LENGTH)
