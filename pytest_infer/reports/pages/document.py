"""The content of a report, independent of its format. Text is raw, and each format escapes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "bad", "unsure", "good", "muted"]
Kind = Literal["name", "text", "number", "verdict", "trend"]
Point = tuple[float, float]

COLOURS: dict[Tone, str] = {
    "plain": "#1c2430",
    "bad": "#c0262d",
    "unsure": "#946200",
    "good": "#17753c",
    "muted": "#667085",
}
TINTS: dict[Tone, str] = {
    "plain": "#eef1f5",
    "bad": "#fdecec",
    "unsure": "#fdf3d7",
    "good": "#e3f5e9",
    "muted": "#eef1f5",
}
_TONES: dict[str, Tone] = {
    "breached": "bad",
    "regressed": "bad",
    "inconclusive": "unsure",
    "unjudged": "unsure",
    "emulated": "unsure",
    "missing": "unsure",
    "loose": "unsure",
    "accepted": "unsure",
    "improved": "good",
}


def tone_of(verdict: str, otherwise: Tone = "muted") -> Tone:
    return _TONES.get(verdict, otherwise)


@dataclass(frozen=True)
class Cell:
    """One cell of a table. Its tone chooses its colour."""

    text: str = ""
    tone: Tone = "plain"
    mark: str = ""
    change: Cell | None = None
    """The change from the baseline, shown beside the value."""
    share: float | None = None
    """The length of a bar behind the text, from 0 to 1."""
    picture: str = ""
    """A JPEG file in base64. A format that has no pictures shows the text."""


@dataclass
class Table:
    """A table of cells. Columns that are empty in every row are dropped."""

    columns: Sequence[tuple[str, Kind]]
    rows: Sequence[Sequence[Cell]]
    title: str = ""

    def __post_init__(self) -> None:
        filled = [i for i in range(len(self.columns)) if any(row[i].text for row in self.rows)]
        self.columns = [self.columns[i] for i in filled]
        self.rows = [[row[i] for i in filled] for row in self.rows] if filled else []

    def changed_columns(self) -> set[int]:
        return {i for row in self.rows for i, cell in enumerate(row) if cell.change}


@dataclass(frozen=True)
class Failure:
    """A cause of failure, with the names of the cases that share it."""

    verdict: str
    title: str
    cases: str
    lines: list[str]


@dataclass(frozen=True)
class Caution:
    """A warning under the headline, about something that the run did not measure."""

    title: str
    text: str


@dataclass(frozen=True)
class Tile:
    """A key value, shown at the top of the report."""

    title: str
    value: str
    detail: str
    tone: Tone
    case: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The data of one chart. `plots.draw` draws each of its subclasses."""

    title: str
    subject: str
    x_label: str
    note: str = ""


@dataclass(frozen=True)
class Series:
    """The points of one variant of a model, such as one precision."""

    label: str
    colour: int
    points: list[Point]
    tops: list[Point] = field(default_factory=list)
    """The points of a dashed line above the series, such as p99 above the mean."""
    tag: str = ""
    """A label for the last point."""


@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    """A chart of series against a count, such as the batch size, or against a rate."""

    y_label: str
    series: list[Series]
    by_count: bool


@dataclass(frozen=True)
class LatencyRow:
    """The latency percentiles of one case."""

    label: str
    colour: int
    values_ms: list[float]
    p50_ms: float | None
    p99_ms: float | None


@dataclass(frozen=True, kw_only=True)
class LatencyChart(Chart):
    """A chart of latency distributions, with a row for each case."""

    rows: list[LatencyRow]


@dataclass(frozen=True)
class ChangeRow:
    """One change from the baseline, with its confidence interval and the change that is allowed."""

    label: str
    tone: Tone
    change: float
    interval: Point | None
    allowed: float | None


@dataclass(frozen=True, kw_only=True)
class ChangeChart(Chart):
    """A chart of changes from the baseline, with a row for each."""

    rows: list[ChangeRow]
    relative: bool


@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    """A histogram of an output's errors."""

    shares: dict[str, float]


@dataclass(frozen=True)
class HistoryLine:
    """One case's values, each with its run's position."""

    label: str
    stretches: list[list[Point]]
    """The line breaks between these."""
    failures: list[Point]


@dataclass(frozen=True, kw_only=True)
class HistoryChart(Chart):
    """A chart of one metric through many runs."""

    y_label: str
    runs: Sequence[str]
    lines: list[HistoryLine]


@dataclass(frozen=True)
class Section:
    """A titled part of a document."""

    title: str
    failures: Sequence[Failure] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    note: str = ""
    """A legend, or what was left out."""
    is_detail: bool = False
    """True if a format with little room may collapse the section."""


@dataclass(frozen=True)
class Document:
    """A whole report. `build.build` makes one from a run, and each page format renders it."""

    headline: str
    tone: Tone
    tally: str
    cautions: list[Caution]
    tiles: list[Tile]
    sections: list[Section]
