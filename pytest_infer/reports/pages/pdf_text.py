"""Fits users' text to the PDF's fonts. A character that no font has is written as its code point."""

from __future__ import annotations

from functools import cache
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

import matplotlib
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont

from pytest_infer.wording import printable

SANS, BOLD, MONO = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono"
_MAX_INDENT = 16
# PDF viewers supply these fonts, so they are not embedded. Each covers the characters of its encoding.
_VIEWER_FONTS = {"STSong-Light": "gbk", "HYSMyeongJo-Medium": "euc_kr"}


@cache
def load_fonts() -> None:
    for name in (SANS, BOLD, MONO):
        pdfmetrics.registerFont(
            TTFont(name, str(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf")))
        )
    for name in _VIEWER_FONTS:
        pdfmetrics.registerFont(UnicodeCIDFont(name))


def markup(text: str, font: str, max_length: int) -> str:
    """A paragraph's markup. Long text loses its middle, since a row cannot be taller than a page."""
    text = "".join(char if _font_of(char, font) else _escaped(char) for char in printable(text))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]} [...] {text[-(max_length // 2) :]}"
    runs = [
        (name, escape("".join(chars))) for name, chars in groupby(text, lambda char: _font_of(char, font))
    ]
    indent = "&nbsp;" * min(len(text) - len(text.lstrip()), _MAX_INDENT)
    return (
        indent
        + "".join(run if name == font else f'<font name="{name}">{run}</font>' for name, run in runs).lstrip()
    )


def for_plots(text: str) -> str:
    """Escapes what the embedded font lacks, since a plot is an image and cannot use the viewer's fonts."""
    return "".join(char if _font_of(char, SANS) == SANS else _escaped(char) for char in printable(text))


@cache
def _font_of(char: str, preferred: str) -> str | None:
    # reportlab maps only 16-bit characters back to text.
    if ord(char) > 0xFFFF:
        return None
    embedded = (name for name in (preferred, SANS) if ord(char) in pdfmetrics.getFont(name).face.charToGlyph)
    viewers = (name for name, encoding in _VIEWER_FONTS.items() if char.encode(encoding, "ignore"))
    return next(embedded, None) or next(viewers, None)


def _escaped(char: str) -> str:
    return char.encode("ascii", "backslashreplace").decode()
