"""The HTML and PDF reports, and what they plot."""

import base64
import shutil
from xml.etree import ElementTree

import matplotlib
import pytest
from prerequisites import absent, require_module
from pypdf import PdfReader
from report_samples import AWKWARD, MACHINE, regressed, sparse, timed, unmeasured, with_text_everywhere, zoo
from result_rows import changed, result_of

from pytest_infer.reports import files
from pytest_infer.reports.pages import build, plots
from pytest_infer.results.run import Run
from pytest_infer.wording import printable

SECTIONS = ["Causes", "Verdicts", "Changes from the baseline", "Speed and accuracy", "Layers"]
SECTIONS += ["Output differences", "Machine"]


@pytest.fixture(scope="module")
def browser():
    require_module("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        names = ["chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path]
        program = next(filter(None, map(shutil.which, names)), None)
        if program is None:
            absent("there is no Chromium")
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report. It must ask for nothing, and the browser must have no complaint about it."""
    page, path = browser.new_page(offline=True), tmp_path / "report.html"
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open_report(results):
        files.write(path, Run(results, MACHINE))
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert complaints == []
        return page

    yield open_report
    page.close()


def words_of(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def charts_of(results):
    return [chart for section in build.build(Run(results, MACHINE)).sections for chart in section.charts]


def pdf_of(results, tmp_path):
    files.write(tmp_path / "report.pdf", Run(results, MACHINE))
    pages = PdfReader(tmp_path / "report.pdf").pages
    return "\n".join(page.extract_text() for page in pages), sum(len(page.images) for page in pages)


def test_a_browser_shows_causes_first_then_the_plots(opened):
    page = opened(zoo(6, failing_every=5))
    assert page.inner_text("h1") == "1 of 6 cases failed"
    assert page.locator("h2").all_inner_texts() == SECTIONS
    first = page.locator("#verdicts tbody tr").first.inner_text().split()
    assert first[:3] == ["REGRESSED", "test_model[net0-cpu-int8-b4]", "0.7540"]
    assert page.locator("figcaption b").all_inner_texts() == [
        "Throughput against the baseline",
        "Throughput against batch size",
        "Latency against batch size",
        "Accuracy against speed",
        "Latency distribution",
        "Values by their error",
        "Values by their error",
    ]
    layers = [row.split() for row in page.locator("#layers tbody tr").all_inner_texts()]
    assert layers[1][:7] == ["conv15", "Conv", "1.500", "10.0%", "75.0M", "50.00", "cpu"]
    assert ["Conv", "15", "12.000", "80.0%", "600.0M", "50.00"] in layers
    assert "Sample CPU" in page.inner_text("#machine")


def test_a_browser_shows_text_as_text(opened):
    page = opened([row for text in AWKWARD for row in with_text_everywhere(text)])
    assert page.locator("script, [onerror], td b, pre *").count() == 0
    cells, logs = set(page.locator("td").all_text_contents()), page.locator("pre").all_text_contents()
    assert set(map(printable, AWKWARD)) <= cells
    assert [log.splitlines()[1:] for log in logs] == [[printable(text)] for text in AWKWARD]
    picture = page.locator("img").first.get_attribute("src").partition(",")[2]
    assert any(AWKWARD[0] in word for word in words_of(base64.b64decode(picture)))


def test_a_browser_shows_rows_that_lack_things(opened):
    page = opened(sparse())
    assert page.locator("#verdicts tbody tr").count() == len(sparse())
    assert page.inner_text("h1") == "1 of 10 cases failed (1 estimated, 1 imported)"


def test_plots_show_text_as_text_whatever_the_users_settings():
    texts = [text[-18:] for text in AWKWARD[2:]]
    rows = [timed(id=f"t[{text}-b{batch}]", batch=batch) for text in texts for batch in (1, 2)]
    throughput = charts_of(rows)[0]
    with matplotlib.rc_context({"text.usetex": True}):
        words = words_of(plots.draw(throughput, "svg"))
        assert matplotlib.rcParams["text.usetex"]
    assert {series.label for series in throughput.series} == {printable(text)[-40:] for text in texts}
    assert {series.label for series in throughput.series} <= set(words)


def test_the_plots_have_the_runs_figures():
    rows = [
        timed(precision="int8", batch=8, ms=2.0, top1=0.7),
        timed(batch=8, ms=4.0),
        timed(batch=2, ms=2.0),
    ]
    changes, throughput, latency, trade_off, spreads = charts_of([regressed(rows[0]), *rows[1:]])
    assert [(each.label, each.points) for each in throughput.series] == [
        ("cpu-fp32", [(2, 1000), (8, 2000)]),
        ("cpu-int8", [(8, 4000)]),
    ]
    assert latency.series[0].points == [(2, 2.0), (8, 4.0)]
    assert [each.points for each in trade_off.series] == [[(1000, 0.76), (2000, 0.76)], [(4000, 0.7)]]
    assert spreads.rows[-1].values_ms == rows[0].quantiles_of("")
    (row,) = changes.rows
    assert [row.change, *row.interval, row.allowed] == pytest.approx([-0.31, -0.33, -0.29, 1 / 1.05 - 1])


def test_accuracy_from_another_test_meets_its_speed():
    rows = [timed(precision=precision, better={}) for precision in ("fp32", "int8")]
    rows += [
        changed(
            row, id=f"test_f1[{row.precision}]", metrics={"f1": f1}, better={"f1": "higher"}, quantiles_ms={}
        )
        for row, f1 in zip(rows, (0.9, 0.8), strict=True)
    ]
    assert [each.points for each in charts_of(rows)[0].series] == [[(2000, 0.9)], [(2000, 0.8)]]


def test_plots_never_mix_sources_or_show_an_emulated_timing():
    rows = [changed(row, model="net") for row in unmeasured()] + [timed(batch=1), timed(batch=2)]
    charts = [chart for chart in charts_of(rows) if chart.title == "Throughput against batch size"]
    assert [(chart.subject, chart.y_label) for chart in charts] == [
        ("net (estimated)", "samples per second (estimated)"),
        ("net (imported)", "samples per second (imported)"),
        ("net", "samples per second"),
    ]


def test_a_logs_runs_make_one_line_across_batch_sizes():
    rows = [
        timed(id=f"{chip} net b{n}", batch=n, source="imported") for chip in ("DCU", "IPU") for n in (4, 16)
    ]
    assert [(each.label, each.points) for each in charts_of(rows)[0].series] == [
        (f"{chip} net cpu-fp32", [(4, 2000), (16, 8000)]) for chip in ("DCU", "IPU")
    ]


def test_the_machine_that_read_a_log_is_not_said_to_have_run_it():
    rows = [result_of(id="a.log", source="imported", machine=facts) for facts in ({}, {"device": "Orin"})]
    (table,) = build.build(Run(rows, MACHINE)).sections[-1].tables
    assert table.title == "Stated for 1 imported case"
    assert [[cell.text for cell in row] for row in table.rows] == [["device", "Orin"]]


@pytest.mark.full_tier
def test_only_the_verdicts_grow_with_the_run():
    def sizes(document):
        return {
            section.title: (len(section.charts), sum(len(table.rows) for table in section.tables))
            for section in document.sections
        }

    small, large = (build.build(Run(zoo(cases, failing_every=250), MACHINE)) for cases in (1000, 5000))
    assert sizes(large) == sizes(small) | {"Verdicts": (0, 5000)}
    speed = large.sections[3]
    assert speed.charts[0].subject == "net41"
    assert "830 more models" in speed.note


def test_the_pdf_has_the_same_sections_and_plots(tmp_path):
    rows = zoo(6, failing_every=5)
    text, pictures = pdf_of(rows, tmp_path)
    assert [line for line in text.splitlines() if line in SECTIONS] == SECTIONS
    assert all(part in text for part in ["1 of 6 cases failed", rows[4].message, "conv15", "Sample CPU"])
    assert pictures >= 6


def test_the_pdf_shows_text_as_text(tmp_path):
    rows = [result_of(id=f"t{i}", outcome="failed", message=text) for i, text in enumerate(AWKWARD)]
    rows += [result_of(id="thai", notes=["ไทย \U0001f600"]), *with_text_everywhere("<b>$\\frac{$模\a")]
    text = "".join(pdf_of(rows, tmp_path)[0].split())
    for words in [*map(printable, AWKWARD), r"\u0e44\u0e17\u0e22\U0001f600", "<b>$\\frac{$模\\x0715"]:
        assert "".join(words.split()) in text


def test_the_pdf_takes_sparse_rows_and_endless_text(tmp_path):
    endless = result_of(
        id="x" * 20_000, outcome="failed", message=("y" * 5000 + "\n") * 500, notes=["模" * 9000]
    )
    wide = result_of(id="wide", metrics={f"{i}" * 900: 1.0 for i in range(9)})
    wide = changed(wide, better=dict.fromkeys(wide.metrics, "higher"))
    text, _ = pdf_of([*sparse(), endless, wide], tmp_path)
    assert all(part in text for part in ["4.250", "estimated", "[475 lines left out]"])
    assert "No results" in pdf_of([], tmp_path)[0]
