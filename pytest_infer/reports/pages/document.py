"""What a report for people holds, apart from any format. Its text is raw: each format escapes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "bad", "unsure", "good", "muted"]
Kind = Literal["name", "text", "number", "verdict"]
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
    "improved": "good",
}


def tone_of(verdict: str, otherwise: Tone = "muted") -> Tone:
    return _TONES.get(verdict, otherwise)


@dataclass(frozen=True)
class Cell:
    text: str = ""
    tone: Tone = "plain"
    mark: str = ""
    change: Cell | None = None
    """From the baseline, shown beside the figure."""
    share: float | None = None
    """From 0 to 1, for a bar behind the text."""


@dataclass
class Table:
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
    verdict: str
    cases: str
    lines: list[str]


@dataclass(frozen=True)
class Tile:
    """A figure at the head of the report."""

    title: str
    value: str
    detail: str
    tone: Tone
    case: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    subject: str
    x_label: str
    note: str = ""


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    points: list[Point]
    tops: list[Point] = field(default_factory=list)
    """A dashed line over the points."""
    tag: str = ""
    """Written at the last point."""


@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    y_label: str
    series: list[Series]
    by_batch: bool


@dataclass(frozen=True)
class Spread:
    label: str
    colour: int
    values_ms: list[float]
    p50_ms: float | None
    p99_ms: float | None


@dataclass(frozen=True, kw_only=True)
class Spreads(Chart):
    rows: list[Spread]


@dataclass(frozen=True)
class Shift:
    label: str
    tone: Tone
    change: float
    interval: Point | None
    allowed: float | None


@dataclass(frozen=True, kw_only=True)
class Shifts(Chart):
    rows: list[Shift]
    relative: bool


@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    shares: dict[str, float]


@dataclass(frozen=True)
class Section:
    title: str
    failures: Sequence[Failure] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    note: str = ""
    """A legend, or what was left out."""
    is_detail: bool = False
    """A format with little room may fold it away."""


@dataclass(frozen=True)
class Document:
    headline: str
    tone: Tone
    tally: str
    cautions: list[str]
    tiles: list[Tile]
    sections: list[Section]
