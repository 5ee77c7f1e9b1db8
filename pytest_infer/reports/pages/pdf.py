"""The PDF report, with the tables and plots of the HTML one."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from reportlab import platypus
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4, landscape
from reportlab.lib.styles import ParagraphStyle

from pytest_infer.reports.pages import build, pdf_text, plots
from pytest_infer.reports.pages.document import (
    COLOURS,
    TINTS,
    Cell,
    Chart,
    Document,
    Failure,
    Kind,
    Section,
    Table,
    Tone,
)
from pytest_infer.reports.pages.pdf_text import BOLD, MONO, SANS
from pytest_infer.results.run import Run

_PAGE = landscape(A4)
_MARGIN_PT = 32
_FRAME_PADDING_PT = 6
_WIDTH_PT = _PAGE[0] - 2 * (_MARGIN_PT + _FRAME_PADDING_PT)
_PLOT_PT = _WIDTH_PT / 2 - 14
_SIZE_PT = 7.5
_LETTER_PT = _SIZE_PT * 0.64
_PADDING_PT = 12
_MAX_CELL_LINES = 16
_LINE = "#d9dfe7"
# reportlab measures the rest of a table again for every page, so one long table takes quadratic time.
_ROWS_AT_ONCE = 120


def render(run: Run) -> bytes:
    pdf_text.load_fonts()
    document = build.build(run)
    story = list(_head(document))
    for section in document.sections:
        story += _section(section)
    title = pdf_text.for_plots(f"pytest-infer: {document.headline}")

    def footer(canvas: Any, template: Any) -> None:
        canvas.setFont(SANS, 7)
        canvas.setFillColor(COLOURS["muted"])
        canvas.drawString(_MARGIN_PT + _FRAME_PADDING_PT, 20, title)
        canvas.drawRightString(_MARGIN_PT + _FRAME_PADDING_PT + _WIDTH_PT, 20, str(template.page))

    file = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), _MARGIN_PT)
    template = platypus.SimpleDocTemplate(file, pagesize=_PAGE, title=title, author="", **margins)
    template.build(story, onFirstPage=footer, onLaterPages=footer)
    return file.getvalue()


@cache
def _style(font: str, size_pt: float, tone: Tone, right: bool = False) -> Any:
    return ParagraphStyle(
        "text",
        fontName=font,
        fontSize=size_pt,
        leading=size_pt * 1.35,
        textColor=COLOURS[tone],
        alignment=TA_RIGHT if right else TA_LEFT,
    )


def _text(text: str, font: str = SANS, size_pt: float = 8, tone: Tone = "plain") -> Any:
    return platypus.Paragraph(pdf_text.markup(text, font, 700), _style(font, size_pt, tone))


def _gap(height_pt: float) -> Any:
    return platypus.Spacer(0, height_pt)


def _panel(lines: Sequence[Any], tone: Tone, tint: str) -> Any:
    commands = [
        ("BACKGROUND", (0, 0), (-1, -1), tint),
        ("LINEBEFORE", (0, 0), (0, -1), 3, COLOURS[tone]),
        ("LEFTPADDING", (0, 0), (-1, -1), 10),
        ("TOPPADDING", (0, 0), (-1, -1), 1),
        ("BOTTOMPADDING", (0, 0), (-1, -1), 1),
        ("TOPPADDING", (0, 0), (0, 0), 6),
        ("BOTTOMPADDING", (0, -1), (0, -1), 6),
    ]
    return platypus.Table([[line] for line in lines], [_WIDTH_PT], style=commands, spaceAfter=6)


def _head(document: Document) -> Iterator[Any]:
    lines = [_text("pytest-infer", BOLD, 8, "muted"), _text(document.headline, BOLD, 18, document.tone)]
    yield _panel([*lines, _text(document.tally, size_pt=9)], document.tone, TINTS[document.tone])
    for caution in document.cautions:
        yield _panel(
            [_text(f"{caution.title}. {caution.text}", tone="unsure")],
            "unsure",
            TINTS["unsure"],
        )
    tiles = [
        [
            _text(tile.title, tone="muted"),
            _text(tile.value, BOLD, 15, tile.tone),
            *(_text(line, size_pt=7, tone="muted") for line in (tile.detail, tile.case)),
        ]
        for tile in document.tiles
    ]
    if tiles:
        yield _boxes(tiles, _WIDTH_PT / 4)


def _boxes(contents: Sequence[Any], width_pt: float) -> Any:
    commands = [("GRID", (0, 0), (-1, -1), 0.5, _LINE), ("VALIGN", (0, 0), (-1, -1), "TOP")]
    commands += [(side, (0, 0), (-1, -1), 6) for side in ("TOPPADDING", "BOTTOMPADDING")]
    return platypus.Table([contents], width_pt, style=commands, hAlign="LEFT", spaceAfter=6)


def _section(section: Section) -> Iterator[Any]:
    heading = [_gap(8), _text(section.title, BOLD, 12), _gap(4)]
    pairs = [section.charts[i : i + 2] for i in range(0, len(section.charts), 2)]
    rows = [_boxes([_chart(chart) for chart in pair], _WIDTH_PT / 2) for pair in pairs]
    if rows:
        yield platypus.KeepTogether([*heading, rows[0]])
    else:
        yield from [platypus.CondPageBreak(110), *heading]
    yield from rows[1:]
    yield from map(_failure, section.failures)
    for table in section.tables:
        yield platypus.CondPageBreak(70)
        if table.title:
            yield from [_text(table.title, BOLD), _gap(3)]
        yield from _table(table)
    if section.note:
        yield _text(section.note, size_pt=7, tone="muted")


def _failure(failure: Failure) -> Any:
    lines = [_text(line, MONO, _SIZE_PT) for line in (failure.cases, *failure.lines)]
    head = _text(f"{failure.verdict}: {failure.title}", BOLD, tone="bad")
    return platypus.KeepTogether([_panel([head, *lines], "bad", "#fbfcfd")])


def _chart(chart: Chart) -> list[Any]:
    picture = io.BytesIO(plots.draw(chart, "png", pdf_text.for_plots))
    return [
        _text(": ".join(filter(None, [chart.title, chart.subject])), BOLD),
        platypus.Image(picture, _PLOT_PT, _PLOT_PT * plots.height_in(chart) / plots.WIDTH_IN),
        _text(chart.note, size_pt=7, tone="muted"),
    ]


def _table(table: Table) -> Iterator[Any]:
    widths, kinds = _widths(table), [kind for _, kind in table.columns]
    commands: list[tuple[Any, ...]] = [
        ("FONT", (0, 0), (-1, -1), SANS, _SIZE_PT, _SIZE_PT * 1.35),
        ("TEXTCOLOR", (0, 0), (-1, -1), COLOURS["plain"]),
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("TOPPADDING", (0, 0), (-1, -1), 2),
        ("BOTTOMPADDING", (0, 0), (-1, -1), 2),
        ("BACKGROUND", (0, 0), (-1, 0), TINTS["plain"]),
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, _LINE),
        *(("ALIGN", (i, 0), (i, -1), "RIGHT") for i, kind in enumerate(kinds) if kind == "number"),
    ]
    header = [Cell(text, "muted") for text, _ in table.columns]
    for start in range(0, len(table.rows), _ROWS_AT_ONCE):
        rows = [header, *table.rows[start : start + _ROWS_AT_ONCE]]
        cells = [list(map(_cell, row, kinds, widths)) for row in rows]
        yield platypus.Table(cells, widths, style=commands, repeatRows=1, hAlign="LEFT", spaceAfter=8)


def _widths(table: Table) -> list[float]:
    """Narrow columns get what they need, and wide ones share the rest."""
    wanted = [
        max(len(header), *(_length(row[i]) for row in table.rows)) * _LETTER_PT * 1.1 + _PADDING_PT + 4
        for i, (header, _) in enumerate(table.columns)
    ]
    widths, room = list(wanted), _WIDTH_PT
    for place, i in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[i] = min(wanted[i], room / (len(wanted) - place))
        room -= widths[i]
    # Spare width goes to the later columns, so that the second stays close to the first.
    first, *rest = widths
    return [first, *(width * (_WIDTH_PT - first) / sum(rest) for width in rest)]


def _length(cell: Cell) -> int:
    return len(cell.text) + 2 * len(cell.mark) + (len(cell.change.text) + 1 if cell.change else 0)


def _cell(cell: Cell, kind: Kind, width_pt: float) -> Any:
    text = f"{cell.text} {cell.mark}" if cell.mark else cell.text
    if kind == "number" and cell.tone == "plain" and not cell.change:
        # A plain number needs no Paragraph, which takes ten times as long to lay out.
        return text
    font = BOLD if cell.tone == "bad" else SANS
    markup = pdf_text.markup(text, font, max(20, int((width_pt - _PADDING_PT) / _SIZE_PT) * _MAX_CELL_LINES))
    if cell.change:
        markup += f' <font color="{COLOURS[cell.change.tone]}" size="6.5">{cell.change.text}</font>'
    return platypus.Paragraph(markup, _style(font, _SIZE_PT, cell.tone, kind == "number"))
