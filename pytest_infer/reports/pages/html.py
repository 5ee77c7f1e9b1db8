"""The HTML report: a single file with no scripts and no network requests."""

from __future__ import annotations

import base64
from importlib import resources

import jinja2

from pytest_infer.reports.pages import build, plots
from pytest_infer.reports.pages.document import COLOURS, TINTS, Chart
from pytest_infer.results.run import Run
from pytest_infer.wording import printable


def render(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    source = resources.files("pytest_infer.reports.pages").joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        document=build.build(run), picture=_picture, colours=COLOURS, tints=TINTS
    )


def _visible(value: object) -> object:
    # Markup, which is what a macro returns, is a subclass of str.
    return printable(value) if type(value) is str else value


def _picture(chart: Chart) -> str:
    """Embeds the plot as an image, so that its styles and ids cannot clash with the page's."""
    return "data:image/svg+xml;base64," + base64.b64encode(plots.draw(chart, "svg")).decode()
