"""The section of a report that shows each case through many runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from pytest_infer.reports.history import Track, Value, tracks
from pytest_infer.reports.pages.document import Cell, HistoryChart, HistoryLine, Kind, Section, Table
from pytest_infer.reports.rows import CaseRow, case_names, shortened, with_source
from pytest_infer.results.metrics import direction_of
from pytest_infer.results.run import Run
from pytest_infer.wording import counted, figure, percent, signed

_MAX_CHARTS, _LINES_A_CHART, _MAX_ROWS, _MAX_BARS = 24, 6, 200, 30
_BARS = "▁▂▃▄▅▆▇█"
# A trend spans at least this share of its values, so that noise does not fill it.
_LEAST_TIMING_SPAN, _LEAST_SCORE_SPAN = 0.3, 0.01
_NOTE = (
    "A speed that was paired is its baseline's value times the paired change, and that of an unchanged model "
    "file stays level, so the machine's load draws no trend. Any other speed is its own run's, and varies "
    "with the machine. A line breaks where values cannot be compared, as on other data. Only a failed check "
    "is a "
    'verdict. A "+" marks a commit with edits.'
)


def section(run: Run) -> Section:
    if not run.earlier:
        return Section("History")
    labels = [_label(each, number) for number, each in enumerate((*run.earlier, run), 1)]
    found = tracks(run)
    cases = [
        (CaseRow(" ".join(filter(None, [name, track.latest.target])), track.latest), track)
        for name, track in zip(case_names([track.latest for track in found]), found, strict=True)
    ]
    cases.sort(key=lambda each: not any(value.failed for value in each[1].values))
    charts = _charts(cases, labels)
    columns: list[tuple[str, Kind]] = [("case", "name"), ("metric", "text"), ("trend", "trend")]
    columns += [(header, "number") for header in ("first", "latest", "change", "worst step")]
    columns += [("at", "text"), ("first failed at", "text")]
    counts = ((len(charts) - _MAX_CHARTS, "more plot"), (len(cases) - _MAX_ROWS, "more row"))
    left_out = " and ".join(counted(count, noun) for count, noun in counts if count > 0)
    return Section(
        f"History of {len(labels)} runs",
        charts=charts[:_MAX_CHARTS],
        tables=[Table(columns, [_row(case, track, labels) for case, track in cases[:_MAX_ROWS]])],
        note=_NOTE + f" Left out: {left_out}. A .csv report has every value." * bool(left_out),
    )


def _label(run: Run, number: int) -> str:
    origin = run.origin
    return (
        origin.short_commit
        if origin.commit
        else (origin.time or "")[5:16].replace("T", " ") or f"run {number}"
    )


def _charts(cases: Sequence[tuple[CaseRow, Track]], labels: Sequence[str]) -> list[HistoryChart]:
    groups: defaultdict[tuple[str, str], list[tuple[CaseRow, Track]]] = defaultdict(list)
    leading = {track.latest.gated_scores[0] for _, track in cases if track.latest.gated_scores}
    for case, track in cases:
        # A second score that never moved needs only its row.
        if (
            track.metric in case.result.scores.keys() - leading
            and len({each.value for each in track.values}) == 1
        ):
            continue
        groups[with_source(case.name.partition("[")[0], case.result), track.metric].append((case, track))
    return [
        HistoryChart(
            title=f"History of {metric}",
            subject=test,
            x_label="commit",
            y_label=shortened(metric, 40),
            runs=labels,
            lines=[_line(*each) for each in members[start : start + _LINES_A_CHART]],
        )
        for (test, metric), members in groups.items()
        for start in range(0, len(members), _LINES_A_CHART)
    ]


def _line(case: CaseRow, track: Track) -> HistoryLine:
    return HistoryLine(
        shortened(case.name.partition("[")[2].replace("]", "") or case.name, 40),
        [[(each.position, each.value) for each in stretch] for stretch in track.stretches],
        [(each.position, each.value) for each in track.values if each.failed],
    )


def _row(case: CaseRow, track: Track, labels: Sequence[str]) -> list[Cell]:
    is_score = track.metric in case.result.scores
    sign = (
        1
        if (case.result.scores[track.metric].better if is_score else direction_of(track.metric)) == "higher"
        else -1
    )

    def change(before: Value, after: Value) -> float:
        return (
            after.value - before.value if is_score else after.value / before.value - 1 if before.value else 0
        )

    written = signed if is_score else percent
    latest = track.values[-1]
    alike = [each for each in track.values if each.conditions == latest.conditions]
    steps = [(change(*pair), pair[1].position) for stretch in track.stretches for pair in pairwise(stretch)]
    worst = min((step for step in steps if sign * step[0] < 0), key=lambda step: sign * step[0], default=None)
    failure = next((labels[each.position] for each in track.values if each.failed), "")
    return [
        Cell(case.label),
        Cell(track.metric),
        Cell(_trend([each.value for each in alike[-_MAX_BARS:]], is_score=is_score), "muted"),
        Cell(figure(alike[0].value)),
        Cell(figure(latest.value)),
        Cell(written(change(alike[0], latest)) if len(alike) > 1 else ""),
        Cell(written(worst[0]) if worst else ""),
        Cell(labels[worst[1]] if worst else "", "muted"),
        Cell(failure, "bad" if failure else "plain"),
    ]


def _trend(values: Sequence[float], *, is_score: bool) -> str:
    top = max(values)
    span = max(top - min(values), abs(top) * (_LEAST_SCORE_SPAN if is_score else _LEAST_TIMING_SPAN)) or 1
    return "".join(_BARS[round((1 - (top - value) / span) * (len(_BARS) - 1))] for value in values)
