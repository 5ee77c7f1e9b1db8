"""Lays a run out as a document. Only the table of verdicts grows with the number of cases."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_infer.reports import changes, layers
from pytest_infer.reports.causes import causes_of
from pytest_infer.reports.changes import Change, changes_of
from pytest_infer.reports.headline import headline
from pytest_infer.reports.pages import charts, history, overview, score_details
from pytest_infer.reports.pages.document import Cell, Document, Kind, Section, Table, tone_of
from pytest_infer.reports.remarks import remarks_on
from pytest_infer.reports.rows import (
    CaseRow,
    cases_of,
    first_names,
    table_rows,
)
from pytest_infer.results.layers import Layer, by_type
from pytest_infer.results.metrics import PER_OUTPUT
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.wording import counted, figure

_MAX_ROWS = 100
_MAX_PROFILES = 6
_MAX_LAYERS = 12
_MAX_MACHINES = 8


def build(run: Run) -> Document:
    results = run.results
    cases = cases_of(table_rows(run))
    final = [case for case in cases if case.result.outcome not in ("rerun", "missing")]
    final_results = [result for result in results if result.outcome != "rerun"]
    found, causes = changes_of(final), causes_of(run)
    sections = [
        overview.failures(causes),
        history.section(run),
        overview.verdicts(cases),
        _unused_limits(run.idle_limits),
        _changes(found),
        score_details.groups(final),
        score_details.lost_samples(final),
        charts.speed(final),
        _layers(final),
        _fallbacks(final),
        _differences(final),
        _notes(run),
        _machines(run),
    ]
    outcome, tone = headline(run)
    return Document(
        outcome,
        tone,
        overview.tally(run),
        overview.cautions(run, final_results),
        [] if causes else overview.tiles(final_results, found),
        [section for section in sections if section.failures or section.charts or section.tables],
    )


def _bounded(columns: Sequence[tuple[str, Kind]], rows: Sequence[Sequence[Cell]]) -> list[Table]:
    return [Table(columns, rows[:_MAX_ROWS])] if rows else []


def _left_out(count: int, noun: str) -> str:
    return f"Left out: {counted(count, f'more {noun}')}. A .json report has them all." if count > 0 else ""


def _unused_limits(limits: Sequence[str]) -> Section:
    return Section(
        "Limits that covered no case",
        tables=_bounded([("limit", "name")], [[Cell(limit)] for limit in limits]),
        note=_left_out(len(limits) - _MAX_ROWS, "limit"),
    )


def _changes(found: Sequence[Change]) -> Section:
    columns: list[tuple[str, Kind]] = [("verdict", "verdict"), ("case", "name"), ("metric", "text")]
    columns += [("check", "text")]
    columns += [
        (header, "number") for header in ("baseline", "now", "change", "allowed", "interval", "resolved")
    ]
    legend = changes.legend((change.check, change.case.result) for change in found[:_MAX_ROWS])
    if any(change.check.baseline_ms for change in found[:_MAX_ROWS]):
        legend.append(
            "a value in ms is a call's time in those turns, so it differs from the candidate's alone"
        )
    notes = [f"Key: {'; '.join(legend)}." if legend else "", _left_out(len(found) - _MAX_ROWS, "change")]
    return Section(
        "Changes from the baseline",
        charts=charts.changes(found),
        tables=_bounded(columns, [_change(change) for change in found[:_MAX_ROWS]]),
        note=" ".join(filter(None, notes)),
    )


def _change(change: Change) -> list[Cell]:
    check, word = change.check, change.verdict.lower()
    return [
        Cell(change.verdict, tone_of(word, "good")),
        Cell(change.case.label),
        Cell(changes.metric_of(check)),
        Cell(check.kind, "muted"),
        *map(Cell, changes.sides(check)),
        Cell(change.amount, tone_of(word, "muted" if check.unchanged else "plain")),
        Cell(changes.allowed(check, change.case.result), "muted"),
        Cell(changes.interval(check, change.case.result, " to ")),
        Cell(changes.resolved(check, change.case.result), "muted"),
    ]


def _number(value: float | None) -> Cell:
    return Cell("" if value is None else figure(value))


def _layers(cases: Sequence[CaseRow]) -> Section:
    profiled = [case for case in cases if case.result.layers]
    numbers: list[tuple[str, Kind]] = [(header, "number") for header in layers.HEADERS]
    tables = []
    for case in profiled[:_MAX_PROFILES]:
        result, total_ms = case.result, layers.total_ms(case.result)
        slowest, types = layers.slowest(result.layers)[:_MAX_LAYERS], layers.slowest(by_type(result.layers))
        counts = Counter(layer.type for layer in result.layers)
        rows = [
            [
                *map(Cell, (layer.name, layer.type)),
                *_layer_cells(layer, total_ms, result),
                *(Cell(text or "", "muted") for text in (layer.device, layer.shapes)),
            ]
            for layer in slowest
        ]
        totals = [
            [Cell(each.name), Cell(str(counts[each.type])), *_layer_cells(each, total_ms, result)]
            for each in types[:_MAX_LAYERS]
        ]
        part = f", the slowest {len(totals)} of {len(types)}" if len(totals) < len(types) else ""
        tables += [
            Table(
                [("layer", "name"), ("type", "text"), *numbers, ("device", "text"), ("shapes", "text")],
                rows,
                f"{case.label}: {layers.summary(result, len(rows))}",
            ),
            Table([("type", "text"), ("layers", "number"), *numbers], totals, f"{case.label}: by type{part}"),
        ]
    note = _left_out(len(profiled) - _MAX_PROFILES, "profile")
    return Section("Layers", tables=tables, note=note, is_detail=True)


def _layer_cells(layer: Layer, total_ms: float, result: Result) -> list[Cell]:
    ms, share, macs, rate = layers.cells_of(layer, total_ms)
    mark = "*" if result.source == "emulated" else ""
    return [
        Cell(ms, mark=mark),
        Cell(share, share=max(0, min(1, layers.share(layer, total_ms)))),
        Cell(macs),
        Cell(rate, mark=mark if rate else ""),
    ]


def _fallbacks(cases: Sequence[CaseRow]) -> Section:
    labels: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        for fallback in case.result.fallbacks.items():
            labels.setdefault(fallback, []).append(case.label)
    rows = [[Cell(layer), Cell(why), Cell(first_names(each))] for (layer, why), each in labels.items()]
    return Section(
        "Layers on another device",
        tables=_bounded([("layer", "name"), ("reason", "text"), ("cases", "text")], rows),
        note=_left_out(len(rows) - _MAX_ROWS, "layer"),
        is_detail=True,
    )


def _differences(cases: Sequence[CaseRow]) -> Section:
    outputs = [(case, name) for case in cases for name in case.result.differences]
    rows = [
        [Cell(case.label), Cell(name)]
        + [_number(case.result.differences[name].get("metrics", {}).get(metric)) for metric in PER_OUTPUT]
        for case, name in outputs[:_MAX_ROWS]
    ]
    columns: list[tuple[str, Kind]] = [("case", "name"), ("output", "name")]
    return Section(
        "Output differences",
        charts=charts.errors(outputs),
        tables=_bounded([*columns, *((metric, "number") for metric in PER_OUTPUT)], rows),
        note=_left_out(len(outputs) - _MAX_ROWS, "output"),
        is_detail=True,
    )


def _notes(run: Run) -> Section:
    remarks = sorted(remarks_on(run), key=lambda remark: remark[0] == "note")
    rows = [[Cell(kind, tone_of(kind)), Cell(text), Cell(cases, "muted")] for kind, text, cases in remarks]
    return Section(
        "Notes",
        tables=_bounded([("kind", "verdict"), ("note", "text"), ("cases", "text")], rows),
        note=_left_out(len(rows) - _MAX_ROWS, "note"),
        is_detail=True,
    )


def _machines(run: Run) -> Section:
    """Imported results show only the machine that their log states, never the one that read the log."""
    groups: defaultdict[tuple[str, tuple[tuple[str, str], ...]], list[Result]] = defaultdict(list)
    for result in run.results:
        ran = result.source in ("measured", "emulated")
        facts = result.machine or (run.machine if ran else {})
        groups["" if ran else result.source, tuple(facts.items())].append(result)
    tables = []
    for (source, kind), group in sorted(groups.items(), key=lambda item: -len(item[1]))[:_MAX_MACHINES]:
        pairs = dict.fromkeys([*kind, *(pair for result in group for pair in result.runtime.items())])
        rows = [[Cell(key.replace("_", " "), "muted"), Cell(value)] for key, value in pairs if value]
        title = (
            f"Stated for {counted(len(group), f'{source} case')}"
            if source
            else f"Ran {counted(len(group), 'case')}"
        )
        tables += [Table([("fact", "text"), ("value", "text")], rows[:_MAX_ROWS], title)] if rows else []
    note = _left_out(len(groups) - _MAX_MACHINES, "machine")
    return Section("Machine", tables=tables, note=note, is_detail=True)
