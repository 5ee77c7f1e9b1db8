"""Chooses what to plot. The number of charts is capped, and failed cases come first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from pytest_infer.reports.changes import Change, allowed_change, by_subject
from pytest_infer.reports.pages.document import (
    Bars,
    ChangeChart,
    ChangeRow,
    Chart,
    Curves,
    LatencyChart,
    LatencyRow,
    Section,
    Series,
    tone_of,
)
from pytest_infer.reports.rows import (
    CaseRow,
    shortened,
    with_source,
)
from pytest_infer.results.json_keys import series_key
from pytest_infer.results.measurement import Timings
from pytest_infer.results.metrics import percentile_of, token_series_of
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
class _Benchmark:
    """One benchmark of one case."""

    case: CaseRow
    prefix: str

    @property
    def batch(self) -> int:
        return self.case.result.batch or 0

    def timing(self, *names: str) -> float | None:
        """The first of these metrics that is above zero, since a logarithmic axis cannot show zero."""
        values = (self.case.result.metrics.get(self.prefix + name, 0) for name in names)
        return next((value for value in values if value > 0), None)

    def latencies_ms(self) -> list[float]:
        result, ends = self.case.result, (self.prefix + "min_ms", self.prefix + "max_ms")
        values = result.quantiles_of(self.prefix) or [
            value
            for name, value in result.metrics.items()
            if name in ends or ((parts := percentile_of(name)) and parts[0] == self.prefix)
        ]
        return sorted(value for value in values if value > 0)


_Variants = Mapping[str, Sequence[_Benchmark]]


def speed(cases: Sequence[CaseRow]) -> Section:
    """Each chart shows one model and one source. Emulated timings are not plotted."""
    by_model: defaultdict[str, list[_Benchmark]] = defaultdict(list)
    scored: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
    for case in cases:
        result = case.result
        if result.scores:
            scored[_configuration(result)].append(result)
        timed = result.timings.values()
        series = (series_key(each.prefix, name) for each in timed for name in ("", *each.quantiles_ms))
        for prefix in dict.fromkeys(["", *series]):
            benchmark = _Benchmark(case, prefix)
            if result.source != "emulated" and (
                benchmark.timing("qps", "mean_ms", "tokens_per_s") or benchmark.latencies_ms()
            ):
                by_model[with_source(result.model or case.name.partition("[")[0], result)].append(benchmark)
    drawn = filter(
        None, (_charts_of(subject, benchmarks, scored) for subject, benchmarks in by_model.items())
    )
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
    subject: str, benchmarks: Sequence[_Benchmark], scored: Mapping[tuple[object, ...], Sequence[Result]]
) -> list[Chart]:
    several_tests = len({benchmark.case.test for benchmark in benchmarks}) > 1
    variants: defaultdict[str, list[_Benchmark]] = defaultdict(list)
    for benchmark in benchmarks:
        variants[_variant(benchmark, several_tests)].append(benchmark)
    chosen = {
        name: sorted(variants[name], key=lambda benchmark: benchmark.batch)
        for name in sorted([*variants][:_MAX_SERIES])
    }
    more = len(variants) - len(chosen)
    note = f"Left out: {counted(more, 'more variant')}." if more else ""
    result = benchmarks[0].case.result
    charts = [
        _by_batch("Throughput", subject, with_source(_QPS, result), _throughputs(chosen), note),
        _by_batch("Latency", subject, with_source("ms per batch", result), _latencies(chosen), note),
        _by_threads(subject, benchmarks, several_tests),
        _trade_off(subject, chosen, scored, note),
        _latency_chart(subject, chosen, note),
        _by_rate(subject, chosen, note),
        _over_time(subject, chosen, note),
    ]
    return [chart for chart in charts if chart]


def _variant(benchmark: _Benchmark, with_test: bool) -> str:
    """The name of a series: what distinguishes this case from the model's others, except batch size."""
    result = benchmark.case.result
    test, _, parameters = benchmark.case.name.partition("[")
    parameters = "".join(parameters.rsplit("]", 1)).removeprefix(f"{result.model}-")
    test, parameters = benchmark.case.without_batch(test), benchmark.case.without_batch(parameters)
    facts = [fact for fact in (result.backend, result.precision) if fact and not (with_test and fact in test)]
    own = parameters or "-".join(facts)
    parts = [test if with_test or not own else "", own, benchmark.prefix.rstrip("_"), result.target]
    return " ".join(filter(None, parts))


def _throughputs(variants: _Variants) -> list[Series]:
    return [
        Series(short(name), colour, _points(benchmarks, "qps"))
        for colour, (name, benchmarks) in enumerate(variants.items())
    ]


def _latencies(variants: _Variants) -> list[Series]:
    return [
        Series(short(name), colour, _points(benchmarks, "mean_ms"), _points(benchmarks, "p99_ms"))
        for colour, (name, benchmarks) in enumerate(variants.items())
    ]


def _points(benchmarks: Sequence[_Benchmark], metric: str) -> list[tuple[float, float]]:
    return [
        (benchmark.batch, value)
        for benchmark in benchmarks
        if benchmark.batch and (value := benchmark.timing(metric))
    ]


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
        by_count=True,
        note=(key + note).strip(),
    )


def _timings_of(variants: _Variants) -> list[tuple[str, Timings]]:
    return [
        (short(f"{name} b{benchmark.batch}"), each)
        for name, benchmarks in variants.items()
        for benchmark in benchmarks
        for each in benchmark.case.result.timings.values()
        if each.prefix == benchmark.prefix
    ]


def _over_time(subject: str, variants: _Variants, note: str) -> Chart | None:
    curves = [(name, each.qps_over_time) for name, each in _timings_of(variants) if each.qps_over_time]
    series = [
        Series(name, colour, [(seconds, qps) for seconds, qps in curve])
        for colour, (name, curve) in enumerate(curves[:_MAX_SERIES])
    ]
    if not series:
        return None
    return Curves(
        title="Speed over time",
        subject=subject,
        x_label="seconds",
        y_label=_QPS,
        series=series,
        by_count=False,
        note=note,
    )


def _by_rate(subject: str, variants: _Variants, note: str) -> Chart | None:
    """The rates that each search for a capacity tried."""
    curves = [(name, each.curve) for name, each in _timings_of(variants) if each.curve]
    if not curves:
        return None
    return Curves(
        title="Latency against rate",
        subject=subject,
        x_label=f"{_QPS}, arriving at random",
        y_label="ms",
        series=[
            Series(name, colour, [(qps, ms) for qps, ms, _ in curve], [(qps, ms) for qps, _, ms in curve])
            for colour, (name, curve) in enumerate(curves[:_MAX_SERIES])
        ],
        by_count=False,
        note=f"Solid lines are p50, and dashed ones the percentile that has the bound. {note}".strip(),
    )


def _by_threads(subject: str, benchmarks: Sequence[_Benchmark], with_test: bool) -> Chart | None:
    points: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    rate = "qps" if any(benchmark.timing("qps") for benchmark in benchmarks) else "tokens_per_s"
    for benchmark in benchmarks:
        if (threads := benchmark.case.result.threads) and (value := benchmark.timing(rate)):
            name = benchmark.case.without_threads(_variant(benchmark, with_test))
            points[f"{name} b{benchmark.batch}"].append((threads, value))
    swept = [(name, sorted(each)) for name, each in points.items() if len(dict(each)) > 1]
    if not swept:
        return None
    more = len(swept) - _MAX_SERIES
    return Curves(
        title="Throughput against threads",
        subject=subject,
        x_label="threads",
        y_label=with_source(_QPS if rate == "qps" else "tokens per second", benchmarks[0].case.result),
        series=[Series(short(name), colour, each) for colour, (name, each) in enumerate(swept[:_MAX_SERIES])],
        by_count=True,
        note=f"Left out: {counted(more, 'more variant')}." if more > 0 else "",
    )


def _trade_off(
    subject: str, variants: _Variants, scored: Mapping[tuple[object, ...], Sequence[Result]], note: str
) -> Chart | None:
    def scores(benchmark: _Benchmark) -> dict[str, float]:
        """The case's own scores, or those of the first test that scored the same configuration."""
        result = benchmark.case.result
        if not result.scores and result.model:
            result = next(iter(scored.get(_configuration(result), ())), result)
        return {name: result.metrics[name] for name in result.gated_scores if name in result.metrics}

    names = [
        name for benchmarks in variants.values() for benchmark in benchmarks for name in scores(benchmark)
    ]
    metric = "top1" if "top1" in names else next(iter(names), "")
    series = []
    for colour, (name, benchmarks) in enumerate(variants.items()):
        found = sorted(
            (qps, scores(benchmark)[metric], benchmark.batch)
            for benchmark in benchmarks
            if (qps := benchmark.timing("qps")) and metric in scores(benchmark)
        )
        if found:
            tag = f"b{found[-1][2]}" if found[-1][2] else ""
            series.append(Series(short(name), colour, [(qps, score) for qps, score, _ in found], tag=tag))
    if sum(len(each.points) for each in series) < 2:
        return None
    result = next(iter(variants.values()))[0].case.result
    return Curves(
        title="Accuracy against speed",
        subject=subject,
        x_label=with_source(_QPS, result),
        y_label=with_source(short(metric), result),
        series=series,
        by_count=False,
        note=f"Each point is a batch size, and the fastest is labelled. {note}".strip(),
    )


def _latency_chart(subject: str, variants: _Variants, note: str) -> Chart | None:
    found = [
        (
            benchmark,
            LatencyRow(short(name + f" b{benchmark.batch}" * bool(benchmark.batch)), colour, values, *marks),
        )
        for colour, (name, benchmarks) in enumerate(variants.items())
        for benchmark in benchmarks
        if len(values := benchmark.latencies_ms()) > 1
        for marks in [(benchmark.timing("p50_ms", "ms"), benchmark.timing("p99_ms"))]
    ]
    if not found:
        return None
    kept = sorted(sorted(range(len(found)), key=lambda i: not found[i][0].case.failed)[:_MAX_ROWS])
    more = f"Left out: {counted(len(found) - len(kept), 'more case')}." if len(kept) < len(found) else ""
    of_tokens = any(token_series_of(benchmark.prefix + "p50_ms") for benchmark, _ in found)
    return LatencyChart(
        title="Latency distribution",
        subject=subject,
        x_label=with_source("ms" if of_tokens else "ms per batch", found[0][0].case.result),
        rows=[found[i][1] for i in kept],
        note=" ".join(filter(None, ["Each tick is a percentile.", more, note])),
    )


def changes(found: Sequence[Change]) -> list[Chart]:
    charts: list[Chart] = []
    for subject, group in by_subject([each for each in found if not each.check.unchanged]).items():
        relative = not group[0].is_score
        better = {"Throughput": "; right is faster", "Latency": "; left is faster"}.get(subject, "")
        more = len(group) - _MAX_ROWS
        charts.append(
            ChangeChart(
                title=f"{subject} against the baseline",
                subject="",
                x_label=f"{'relative' if relative else 'absolute'} change{better}",
                rows=[_change_row(change) for change in group[:_MAX_ROWS]],
                relative=relative,
                note=f"Left out: {counted(more, 'more change')}. Regressions come first." if more > 0 else "",
            )
        )
    return charts


def _change_row(change: Change) -> ChangeRow:
    check, result = change.check, change.case.result
    # A stored check of a timing depends on several metrics, so its tolerance is no line that could be drawn.
    allowed = allowed_change(check, result) if change.is_score or check.kind == "paired" else None
    metric = "" if check.metric == "qps" else check.metric
    kind = "" if change.is_score or check.kind == "paired" else check.kind
    label = short(" ".join(filter(None, [change.case.name.removeprefix("test_"), metric, kind])))
    return ChangeRow(
        with_source(label, result),
        tone_of(change.verdict.lower()),
        check.change or 0,
        None if check.low is None or check.high is None else (check.low, check.high),
        allowed,
    )


def errors(outputs: Sequence[tuple[CaseRow, str]]) -> list[Chart]:
    counted_outputs = [(case, name) for case, name in outputs if case.result.differences[name].get("counts")]
    more = len(counted_outputs) - _MAX_OUTPUTS
    note = f"Left out: the plots of {counted(more, 'more output')}." if more > 0 else ""
    return [
        Bars(
            title="Values by their error",
            subject=f"{name} of {case.label}",
            x_label=with_source("absolute difference from the reference, up to", case.result),
            shares=_shares(case.result.differences[name]["counts"]),
            note=note if position == _MAX_OUTPUTS else "",
        )
        for position, (case, name) in enumerate(counted_outputs[:_MAX_OUTPUTS], 1)
    ]


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    """Each bar's share, smallest errors first. If there are too many bars, the smallest are merged."""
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


def short(label: str) -> str:
    return shortened(label, _MAX_LABEL_LENGTH)
