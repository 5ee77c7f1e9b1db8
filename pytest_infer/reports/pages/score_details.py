"""The sections on where a score changed: by class and by slice, and on single samples."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_infer.reports.pages.charts import short
from pytest_infer.reports.pages.document import Cell, ChangeChart, ChangeRow, Kind, Section, Table, tone_of
from pytest_infer.reports.rows import CaseRow, with_source
from pytest_infer.results.schema import Check, GroupChange, LostSample
from pytest_infer.wording import counted, figure, signed

_MAX_CHECKS = 6
_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
_GROUP_COLUMNS: list[tuple[str, Kind]] = [
    ("verdict", "verdict"),
    ("class or slice", "name"),
    *((header, "number") for header in ("count", "baseline", "candidate", "change", "interval")),
]
_SAMPLE_COLUMNS: list[tuple[str, Kind]] = [
    ("sample", "name"),
    *((header, "text") for header in ("content", "label", "baseline", "candidate")),
]


def groups(cases: Sequence[CaseRow]) -> Section:
    found = [(case, check) for case in cases for check in case.result.checks if check.groups]
    found.sort(key=lambda each: not each[1].fails)
    shown = found[:_MAX_CHECKS]
    return Section(
        "Classes and slices",
        charts=[_chart(case, check) for case, check in shown],
        tables=[
            Table(_GROUP_COLUMNS, list(map(_group_row, check.groups or ())), f"{case.label}: {check.metric}")
            for case, check in shown
            if check.fails
        ],
        note=f"Left out: {counted(len(found) - len(shown), 'more plot')}." if found[_MAX_CHECKS:] else "",
        is_detail=not any(check.fails for _, check in shown),
    )


def _chart(case: CaseRow, check: Check) -> ChangeChart:
    score = case.result.scores.get(check.metric)
    rows = [
        ChangeRow(
            short(each["title"].removeprefix("slice ")),
            tone_of(each["verdict"]),
            each["value"] - each["baseline"],
            (each["low"], each["high"]),
            None,
        )
        for each in check.groups or ()
    ]
    return ChangeChart(
        title=f"Change of {score.worst_of} by slice" if score and score.slices else "Change by class",
        subject=case.label,
        x_label=with_source("absolute change, of those that changed most", case.result),
        rows=rows,
        relative=False,
    )


def _group_row(group: GroupChange) -> list[Cell]:
    verdict = group["verdict"]
    return [
        Cell(verdict.upper() if verdict == "regressed" else verdict, tone_of(verdict, "good")),
        Cell(group["title"]),
        Cell(group["size"], "muted"),
        Cell(figure(group["baseline"])),
        Cell(figure(group["value"])),
        Cell(signed(group["value"] - group["baseline"]), tone_of(verdict, "plain")),
        Cell(f"{group['low']:+.2g} to {group['high']:+.2g}"),
    ]


def lost_samples(cases: Sequence[CaseRow]) -> Section:
    """The samples whose content the user asked for. A failure's message has all else about them."""
    found: dict[str, tuple[str, list[LostSample]]] = {}
    for case in cases:
        for check in case.result.checks:
            if check.lost and any(each["text"] or each["picture"] for each in check.lost):
                found.setdefault(repr(check.lost), (f"{case.label}: {check.metric}", check.lost))
    tables = [Table(_SAMPLE_COLUMNS, list(map(_sample_row, lost)), title) for title, lost in found.values()]
    more = len(tables) - _MAX_CHECKS
    note = f"Left out: {counted(more, 'more table')}." if more > 0 else ""
    return Section("Samples that lost most", tables=tables[:_MAX_CHECKS], note=note, is_detail=True)


def _sample_row(sample: LostSample) -> list[Cell]:
    picture = sample["picture"] if _BASE64.fullmatch(sample["picture"]) else ""
    return [
        Cell(sample["id"]),
        Cell(sample["text"] or ("a picture" if picture else ""), picture=picture),
        Cell(sample["label"]),
        Cell(sample["baseline"]),
        Cell(sample["candidate"], "bad"),
    ]
