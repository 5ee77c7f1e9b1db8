"""Draws charts with matplotlib, without pyplot and without the user's matplotlib settings."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from pytest_infer.reports.pages.document import (
    COLOURS,
    Bars,
    ChangeChart,
    Chart,
    Curves,
    HistoryChart,
    LatencyChart,
)
from pytest_infer.wording import printable

WIDTH_IN = 5.2
_HEIGHT_IN = 2.6
_ROW_IN = 0.18
_FRAME_IN = 0.95
_MAX_BATCH_TICKS = 10
_MAX_RUN_TICKS = 30
_LINEAR_SPAN = 20
# Each series also has its own marker, for print and for those who cannot tell the colours apart.
_PALETTE = ("#2563c9", "#e08a00", "#0e9384", "#8b5cf6", "#d9569b", "#4aa8d8", "#7a5c3e", "#475467")
_MARKERS = "osD^vPXh"
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pytest-infer",
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": COLOURS["plain"],
    "axes.axisbelow": True,
    "axes.edgecolor": "#c5ccd6",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": COLOURS["muted"],
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e9edf2",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "xtick.color": "#c5ccd6",
    "xtick.labelcolor": COLOURS["plain"],
    "ytick.color": "#c5ccd6",
    "ytick.labelcolor": COLOURS["plain"],
}

_Text = Callable[[str], str]


def draw(chart: Chart, form: Literal["svg", "png"], text: _Text = printable) -> bytes:
    """Returns the image. `text` escapes the characters of users' text that the font cannot show."""
    picture = io.BytesIO()
    with warnings.catch_warnings(), style.context(["default", _STYLE]):
        # Most warnings are about glyphs that the font lacks. A browser takes those from its own fonts.
        warnings.simplefilter("ignore")
        figure = Figure((WIDTH_IN, height_in(chart)), layout="constrained")
        axes = figure.add_subplot(xlabel=text(chart.x_label))
        if isinstance(chart, Curves):
            _curves(axes, chart, text)
        elif isinstance(chart, LatencyChart):
            _latencies(axes, chart, text)
        elif isinstance(chart, ChangeChart):
            _changes(axes, chart, text)
        elif isinstance(chart, Bars):
            _bars(axes, chart, text)
        elif isinstance(chart, HistoryChart):
            _history(axes, chart, text)
        handles, labels = axes.get_legend_handles_labels()
        if isinstance(chart, Curves):
            # These are not given to plot(), which drops a label that starts with an underscore.
            labels = [text(series.label) for series in chart.series]
        elif isinstance(chart, HistoryChart):
            labels = [text(line.label) for line in chart.lines] + labels[len(chart.lines) :]
        if labels:
            figure.legend(
                handles, labels, loc="outside upper left", ncols=_legend_columns(labels), handlelength=1.6
            )
        figure.savefig(picture, format=form, dpi=200, metadata={"Date": None} if form == "svg" else None)
    return picture.getvalue()


def height_in(chart: Chart) -> float:
    if isinstance(chart, LatencyChart | ChangeChart):
        # The chart is stretched to the height of its neighbour, unless it has very few rows.
        rows_in = _ROW_IN * max(len(chart.rows), 2)
        return min(max(_FRAME_IN + rows_in, _HEIGHT_IN), _FRAME_IN + 2 * rows_in)
    if isinstance(chart, Curves):
        labels = [series.label for series in chart.series]
        return _HEIGHT_IN + _ROW_IN * ((len(labels) - 1) // _legend_columns(labels))
    return _HEIGHT_IN + (3 * _ROW_IN if isinstance(chart, HistoryChart) else 0)


def _legend_columns(labels: Sequence[str]) -> int:
    """How many columns of a legend fit."""
    return max(1, min(4, 76 // (max(map(len, labels)) + 7)))


def _curves(axes: Axes, chart: Curves, text: _Text) -> None:
    for series in chart.series:
        colour, (xs, ys) = _PALETTE[series.colour], zip(*series.points, strict=True)
        line = "-" if chart.by_count or series.tops else ""
        axes.plot(xs, ys, color=colour, marker=_MARKERS[series.colour], linestyle=line, label="series")
        if series.tops:
            axes.plot(
                *zip(*series.tops, strict=True), color=colour, marker="_", linestyle="--", linewidth=0.8
            )
        if series.tag:
            place = (5, -9 if series.colour % 2 else 4)
            axes.annotate(series.tag, series.points[-1], place, textcoords="offset points", color=colour)
    axes.set_ylabel(text(chart.y_label))
    points = [point for series in chart.series for point in series.points + series.tops]
    if not chart.by_count:
        axes.margins(0.1, 0.25)
        _scale(axes, axes.xaxis, [x for x, _ in points])
        return
    batches = sorted({x for x, _ in points})
    ticks = batches[:: 1 + (len(batches) - 1) // _MAX_BATCH_TICKS]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{batch:.0f}" for batch in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    if not _scale(axes, axes.yaxis, [y for _, y in points]):
        axes.set_ylim(0, max(y for _, y in points) * 1.08)


def _scale(axes: Axes, axis: Axis, values: Sequence[float]) -> bool:
    """Makes the axis logarithmic if the values lie far apart, and says whether it did."""
    span = max(values) / min(values)
    if span > _LINEAR_SPAN:
        axes.set(**{"xscale" if axis is axes.xaxis else "yscale": "log"})
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
    return span > _LINEAR_SPAN


def _latencies(axes: Axes, chart: LatencyChart, text: _Text) -> None:
    for y, row in enumerate(chart.rows):
        colour, values = _PALETTE[row.colour], row.values_ms
        axes.plot([values[0], values[-1]], [y, y], color=colour, linewidth=0.7, alpha=0.6)
        axes.vlines(values, y - 0.3, y + 0.3, color=colour, alpha=0.35 if len(values) > 20 else 1, lw=0.9)
    ink: dict[str, Any] = {"color": COLOURS["plain"], "linestyle": "", "markersize": 3.5}
    if medians := [(row.p50_ms, y) for y, row in enumerate(chart.rows) if row.p50_ms]:
        axes.plot(*zip(*medians, strict=True), marker="o", label="p50", **ink)
    if tails := [(row.p99_ms, y) for y, row in enumerate(chart.rows) if row.p99_ms]:
        axes.plot(*zip(*tails, strict=True), marker="D", markerfacecolor="white", label="p99", **ink)
    _scale(axes, axes.xaxis, [value for row in chart.rows for value in row.values_ms])
    _name_rows(axes, [text(row.label) for row in chart.rows])


def _changes(axes: Axes, chart: ChangeChart, text: _Text) -> None:
    axes.axvline(0, color=COLOURS["muted"], linewidth=0.8)
    for y, row in enumerate(chart.rows):
        if row.interval:
            axes.plot(row.interval, [y, y], color=COLOURS[row.tone], linewidth=5, alpha=0.35)
        axes.plot([row.change], [y], color=COLOURS[row.tone], marker="o")
    if any(row.interval for row in chart.rows):
        axes.plot([], [], color=COLOURS["muted"], linewidth=5, alpha=0.35, label="interval")
    if allowed := [(row.allowed, y) for y, row in enumerate(chart.rows) if row.allowed is not None]:
        xs, ys = zip(*allowed, strict=True)
        axes.plot(xs, ys, "|", color=COLOURS["plain"], markersize=9, markeredgewidth=1.2, label="allowed")
    axes.margins(x=0.08)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    scale, unit = (100, "%") if chart.relative else (1, "")
    axes.xaxis.set_major_formatter(lambda x, _: f"{x * scale:+.4g}{unit}" if abs(x) > 1e-12 else "0")
    _name_rows(axes, [text(row.label) for row in chart.rows])


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, fontsize=7.5)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")


def _history(axes: Axes, chart: HistoryChart, text: _Text) -> None:
    for index, line in enumerate(chart.lines):
        points = [point for stretch in line.stretches for point in (*stretch, (math.nan, math.nan))]
        look: dict[str, Any] = {"color": _PALETTE[index], "marker": _MARKERS[index], "markersize": 3}
        axes.plot(*zip(*points, strict=True), linewidth=1.1, label="series", **look)
    if failures := [point for line in chart.lines for point in line.failures]:
        ring: dict[str, Any] = {"color": COLOURS["bad"], "markerfacecolor": "none", "markersize": 9}
        axes.plot(*zip(*failures, strict=True), "o", label="failed", **ring)
    # The latest run always has its label.
    ticks = range(len(chart.runs) - 1, -1, -math.ceil(len(chart.runs) / _MAX_RUN_TICKS))
    axes.set_xticks(ticks, [text(chart.runs[at]) for at in ticks], rotation=90, fontsize=7)
    axes.set_xlim(-0.6, len(chart.runs) - 0.4)
    axes.set_ylabel(text(chart.y_label))
    axes.margins(y=0.12)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
    axes.grid(visible=False, axis="x")


def _bars(axes: Axes, chart: Bars, text: _Text) -> None:
    places, shares = range(len(chart.shares)), list(chart.shares.values())
    bars = axes.bar(places, shares, 0.7, color=_PALETTE[0])
    axes.bar_label(bars, [f"{share:.1%}" if share >= 0.001 else "<0.1%" for share in shares], fontsize=7)
    axes.set_xticks(places, [text(label) for label in chart.shares], fontsize=7)
    axes.set_xlim(-1, len(shares))
    axes.margins(y=0.12)
    axes.set_ylabel("share of the values")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    axes.grid(visible=False, axis="x")
