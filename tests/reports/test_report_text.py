"""Markdown, CSV and the dashboards' JSON."""

import csv
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_samples import (
    AWKWARD,
    MACHINE,
    paired,
    regressed,
    sparse,
    timed,
    unmeasured,
    with_text_everywhere,
    zoo,
)

from pytest_infer.errors import InputError
from pytest_infer.reports import files
from pytest_infer.reports.pages import markdown, step_summary
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check
from pytest_infer.wording import printable

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture
def report(tmp_path):
    def write(suffix, results):
        path = tmp_path / f"report{suffix}"
        files.write(path, Run(results, MACHINE))
        if suffix == ".csv":
            with path.open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file))
        return json.loads(path.read_text()) if suffix.endswith(".json") else path.read_text("utf-8")

    return write


def parsed(results):
    """The Markdown's structure, and its pieces of text."""
    structure, texts = [], []
    for token in PARSER.parse(markdown.render(Run(results, MACHINE))):
        structure.append(token.content if token.type == "html_block" else token.type)
        children = token.children or []
        structure += [child.type for child in children if child.type not in ("text", "code_inline")]
        texts.append("".join(child.content for child in children) if children else token.content)
    return structure, texts


def test_markdown_leads_with_the_outcome_and_the_failures(report):
    text = report(".md", [timed(batch=1), regressed(timed(batch=4))])
    marks = ["1 of 2 cases failed", "### Causes", "is slower: qps -31%", "qps regressed: net", "### Verdicts"]
    marks += ["**REGRESSED** | `test_model[net-cpu-fp32-b4]`", "`test_model[net-cpu-fp32-b1]`"]
    marks += ["### Changes", "-33% to -29%", "Sample CPU"]
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


@pytest.mark.parametrize("text", AWKWARD, ids=range(len(AWKWARD)))
def test_markdown_shows_text_as_text(text):
    structure, texts = parsed(with_text_everywhere(text))
    assert structure == parsed(with_text_everywhere("plain"))[0]
    shown = printable(text)
    assert {shown, f"{shown}15", f"{shown}_out"} <= set(texts)
    assert any(each.endswith(f":\n{shown}\n") for each in texts)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.text("a1 `|\\*_~<>[]()!#$&-+.:\n", min_size=1, max_size=12).filter(lambda text: text.strip() == text)
)
def test_no_note_or_id_changes_the_markdown_structure(text):
    def rows(words):
        return [timed(id=f"a.py::{words}", notes=[words], outcome="failed", message=f"failed\n{words}")]

    structure, texts = parsed(rows(text))
    assert structure == parsed(rows("plain"))[0]
    assert sum(printable(text) in each for each in texts) >= 3


def test_markdown_keeps_mentions_links_and_formulas_in_code(report):
    text = report(".md", [timed(notes=["ask @team of #1 at www.example.org :tada: $x$"])])
    assert "ask `@team` of `#1` at `www.example.org` `:tada`: `$x$`" in text


def test_a_large_run_fits_a_comment_and_keeps_its_failures(report):
    text = report(".md", zoo(1200, failing_every=400))
    assert len(text.encode()) <= 65_536
    assert text.partition("### Verdicts")[2].partition("### Changes")[0].count("REGRESSED") == 3
    assert "Left out to fit" in text
    assert text.endswith("</details>\n")


def test_the_step_summary_stays_within_its_limit(tmp_path):
    path, earlier = tmp_path / "summary", b"x" * 1_015_000
    path.write_bytes(earlier)
    reasons = [step_summary.append(path, Run(zoo(300, failing_every=100), MACHINE), 1) for _ in range(8)]
    assert reasons[0] is None
    assert reasons[-1] == "it is full"
    assert path.stat().st_size <= 1024 * 1024
    assert path.read_bytes().startswith(earlier + b"\n\n## ")


def test_csv_has_the_verdict_that_the_table_shows(report):
    unchanged = Check(metric="qps", kind="paired", verdict="ok", value=1, unchanged=True)
    (row,) = report(".csv", [replace(timed(), checks=[unchanged])])
    assert row["verdict"] == "unchanged"


def test_csv_has_a_row_for_each_case_with_exact_numbers(report):
    slow = regressed(timed(ms=3.0))
    own = timed(batch=8, metrics={"batch": 99, "delta": -1.5})
    first, second = report(".csv", [slow, own])
    assert [first[key] for key in ("id", "outcome", "verdict", "source")] == [
        slow.id,
        "failed",
        "REGRESSED",
        "measured",
    ]
    assert float(first["qps"]) == slow.metrics["qps"]
    assert [float(first[f"qps.change{end}"]) for end in ("_low", "", "_high")] == pytest.approx(
        [-0.33, -0.31, -0.29]
    )
    assert [second[key] for key in ("batch", "metric.batch", "delta", "qps")] == ["8", "99", "-1.5", ""]


@pytest.mark.parametrize("text", [*AWKWARD, "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1"], ids=range(16))
def test_no_csv_cell_is_a_formula(report, text):
    rows = report(".csv", with_text_everywhere(text))
    assert len(rows) == 2
    assert rows[0]["model"].replace("'", "") == printable(text)
    words = [*rows[0], *(rows[0][key] for key in ("id", "model", "target", "notes", "message"))]
    assert all(word.isprintable() for word in words)
    assert not [part for word in words for part in word.split(";") if part.strip().startswith(tuple("=+-@"))]


def test_bencher_gets_its_own_units_and_bounded_names(report):
    metrics = {"qps": 500.0, "mean_ms": 2.0, "p99_ms": 3.0, "calls": 9, "first_ms": 8.0, "latency": 4}
    metrics |= {"speedup": 1.5, "speedup_low": 1.4, "speedup_high": 1.6}
    usual = timed(test="t.py::test", target="orin", metrics=metrics, better={"latency": "lower"})
    names = {"é" * 70 + end: 1.0 for end in "ab"}
    long = [timed(id="é" * 1100 + end, metrics=names, better=dict.fromkeys(names, "higher")) for end in "ab"]
    document = report(".bencher.json", [usual, *long])
    assert document.pop("t.py::test on orin") == {
        "throughput": {"value": 500},
        "latency": {"value": 2_000_000},
        "p99_ms": {"value": 3},
        "recorded_latency": {"value": 4},
        "speedup": {"value": 1.5, "lower_value": 1.4, "upper_value": 1.6},
    }
    assert [len(name.encode()) <= 1024 for name in document] == [True, True]
    assert [len(name.encode()) <= 64 for measures in document.values() for name in measures] == [True] * 4


def test_github_action_benchmark_gets_a_file_for_each_direction(report):
    metrics = {"top1": 0.7, "wer": 0.1, "size": 3, "qps": 500.0, "cold_p99_ms": 3.0, "calls": 9}
    row = timed(id="t", metrics=metrics, better={"top1": "higher", "wer": "lower", "size": "neither"})
    rows = [replace(row, outcome="rerun"), row]
    bigger, smaller = (report(f".gab-{end}.json", rows) for end in ("bigger", "smaller"))
    assert [(each["name"], each["unit"], each["value"]) for each in bigger + smaller] == [
        ("t top1", "score", 0.7),
        ("t qps", "samples/s", 500),
        ("t wer", "score", 0.1),
        ("t cold_p99_ms", "ms", 3),
    ]
    assert len(bigger) == 2


def test_dashboards_keep_text_and_tell_equal_ids_apart(report):
    rows = [timed(id=text) for text in AWKWARD * 2]
    names = [printable(text) + end for end in ("", " #2") for text in AWKWARD]
    assert list(report(".bencher.json", rows)) == names
    assert [each["name"] for each in report(".gab-bigger.json", rows)][::2] == [f"{n} top1" for n in names]


def test_what_was_not_measured_says_so_beside_every_figure(report):
    rows = unmeasured()
    sources = [row.source for row in rows]
    benchmarks = report(".bencher.json", rows)
    assert [name.partition(":")[0] for name in benchmarks] == sources
    assert ["throughput" in measures for measures in benchmarks.values()] == [False] * 2 + [True] * 4
    entries = report(".gab-smaller.json", rows)
    assert {(each["name"].partition(":")[0], each["unit"]) for each in entries} == {
        ("estimated", "ms (estimated)"),
        ("imported", "ms (imported)"),
    }
    assert [(row["source"], bool(row["qps"])) for row in report(".csv", rows)] == [
        (source, source != "emulated") for source in sources
    ]
    text = report(".md", rows).partition("<summary>Notes")[0]
    causes = text.partition("### Causes")[2].partition("### Verdicts")[0]
    assert all(f"**{source}, REGRESSED" in causes for source in sources)
    text = text.replace(causes, "")
    assert "(2 emulated, 2 estimated, 2 imported)" in text.splitlines()[0]
    for source in set(sources):
        lines = [line for line in text.splitlines() if f"[{source[:3]}-" in line]
        assert len(lines) > 3
        assert all(source in line for line in lines)


@pytest.mark.parametrize(
    ("rows", "sign", "headline"),
    [
        ([], "\N{LARGE ORANGE DIAMOND}", "No results"),
        ([timed(outcome="rerun"), timed(attempt=2)], "\N{WHITE HEAVY CHECK MARK}", "1 case passed"),
        ([timed(outcome="skipped")], "\N{LARGE ORANGE DIAMOND}", "None of 1 case passed"),
        ([timed(source="emulated")], "\N{LARGE ORANGE DIAMOND}", "1 case passed (1 emulated)"),
        (
            [timed(checks=[paired("inconclusive", 0)])],
            "\N{LARGE ORANGE DIAMOND}",
            "1 case passed (1 not settled)",
        ),
    ],
)
def test_only_a_measured_and_settled_run_is_green(report, rows, sign, headline):
    assert report(".md", rows).startswith(f"## {sign} pytest-infer: {headline}\n")


def test_a_figure_that_overflows_is_explained(report):
    with pytest.raises(InputError, match="cannot show these values"):
        report(".bencher.json", [timed(metrics={"mean_ms": 1e308})])


def test_a_change_too_small_to_show_is_left_out_unless_it_failed(report):
    check = Check(metric="top1", kind="stored", verdict="ok", value=0.759996, baseline=0.76, change=-4e-06)
    assert "4e-06" not in report(".md", [timed(checks=[check])])
    assert "4e-06" in report(".md", [timed(checks=[replace(check, verdict="regressed")], outcome="failed")])


def test_the_head_shows_the_worst_paired_change_and_not_stored_noise(report):
    noise = Check(metric="qps", kind="stored", verdict="ok", change=-0.2)
    rows = [timed(checks=[check]) for check in (noise, paired("ok", 0.04), paired("ok", -0.01))]
    assert "Throughput against the baseline: **-1.0%**" in report(".md", rows)


def test_rows_may_lack_anything(report):
    assert "4.250" in report(".md", sparse())
    assert len(report(".csv", sparse())) == len(sparse())
    assert report(".bencher.json", sparse())["a.py::test_again"] == {"throughput": {"value": 2}}
    assert [report(suffix, []) for suffix in (".csv", ".bencher.json")] == [[], {}]


def test_a_file_for_github_action_benchmark_is_never_empty(report):
    assert report(".gab-bigger.json", []) == [{"name": "passed cases", "unit": "cases", "value": 0}]
    assert report(".gab-smaller.json", []) == [{"name": "failed cases", "unit": "cases", "value": 0}]
